"""An NVIDIA GPU and one of its streams. Only this file uses CuPy, and imports it when asked."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from arena._shim import Block, Heap
from arena.adapters import per_thread
from arena.devices import cuda_driver, cuda_slab
from arena.devices.base import Device, Slab
from arena.devices.cuda_driver import (
    CU_EVENT_DISABLE_TIMING,
    CU_STREAM_LEGACY,
    CU_STREAM_PER_THREAD,
)
from arena.devices.cuda_staging import Staging
from arena.sizes import format_size


@dataclass(eq=False)
class CudaDevice(Device):
    name = "cuda"
    libraries = ("cupy",)

    index: int
    driver: ctypes.CDLL
    context: int
    stream: int
    cupy_stream: Any = None
    """It keeps `stream` alive."""
    thread: threading.Thread = field(default_factory=threading.current_thread)
    """Whose stream it is, if it is a per-thread default stream. Those all have one handle."""

    def __post_init__(self) -> None:
        self._gpu = cuda_driver.context_of(self.driver, self.context)
        # Any thread may fill or copy. The legacy stream is in order with every thread's default.
        self._queue = CU_STREAM_LEGACY if self.stream == CU_STREAM_PER_THREAD else self.stream
        self._staging = Staging(self._gpu, self._queue)

    @classmethod
    def open(cls, index: int | None) -> Self:
        """Its queue is the stream that is current on that GPU now."""
        cuda = import_cupy().cuda
        try:
            driver = cuda_driver.load_library()
            index, context = cuda_driver.open_gpu(driver, index)
            stream = cuda.get_current_stream(index)
            return cls(index, driver, context, stream.ptr, stream)
        except (RuntimeError, OSError, AttributeError) as error:  # an old driver lacks a function
            raise RuntimeError(
                f"Arena(device='cuda') found no usable GPU ({error}). It needs an NVIDIA GPU that "
                "`nvidia-smi` lists, and a driver as new as CuPy's CUDA. Without one, use "
                "device='cpu'."
            ) from error

    @property
    def location(self) -> str:
        return f"cuda:{self.index} stream {self.stream}"

    def current_gpu(self) -> int:
        """The GPU to which CuPy sends this thread's work."""
        return import_cupy().cuda.get_device_id()

    def current_stream(self) -> int:
        """The stream to which CuPy sends this thread's work for this GPU."""
        return import_cupy().cuda.get_current_stream(self.index).ptr

    def check_queue(self) -> None:
        # A freed block is issued again at once, which is safe only in the order of one stream.
        if not self._is_stream_current():
            whose = f", the default stream of thread {self.thread.name!r}"
            raise RuntimeError(
                "this arena is bound to the CUDA stream that was current when it was made"
                f"{whose if self.stream == CU_STREAM_PER_THREAD else ''}; "
                "make one arena for each stream"
            )

    def _is_stream_current(self) -> bool:
        if self.stream == CU_STREAM_PER_THREAD and threading.current_thread() is not self.thread:
            return False
        return self.current_stream() == self.stream

    def missing_for_engine(self) -> str | None:
        """What an engine, which launches from any thread, needs and this device lacks."""
        if self.stream != CU_STREAM_PER_THREAD:
            return None
        return (
            "one stream for all threads, not the per-thread default: "
            "make the arena inside `with cupy.cuda.Stream():`"
        )

    # ---- Memory ----

    def allocate_slab(self, capacity: int | None) -> Slab:
        return cuda_slab.allocate_slab(self._gpu, self.index, self._queue, capacity, self)

    def shortage(self) -> str:
        free, total = map(format_size, self._gpu.memory_info())
        return f"GPU {self.index} has only {free} free, of {total}"

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        with self.activate():
            array = import_cupy().empty(shape, dtype)
        self.fill(array.data.ptr, array.nbytes, 0)
        return array

    # ---- Copies and fills ----

    def upload(self, target: int, source: np.ndarray) -> None:
        self._staging.upload(target, source)

    def download_all(self, copies: Sequence[tuple[np.ndarray, int]]) -> None:
        self._staging.download_all(copies)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            self._gpu.call("cuMemcpyDtoDAsync_v2", target, source, nbytes, self._queue)

    def fill(self, target: int, nbytes: int, byte: int) -> None:
        if nbytes:
            self._gpu.call("cuMemsetD8Async", target, byte, nbytes, self._queue)

    def synchronize(self) -> None:
        self._gpu.call("cuStreamSynchronize", self._queue)

    def order(self, first: int, then: int) -> None:
        """What is queued on the stream `then` from now on runs after what `first` has now. Either
        may be another library's. The host does not wait."""
        gpu = self._gpu
        event = gpu.new(ctypes.c_void_p, "cuEventCreate", CU_EVENT_DISABLE_TIMING)
        try:
            gpu.call("cuEventRecord", event, first)
            gpu.call("cuStreamWaitEvent", then, event, 0)
        finally:
            gpu.call("cuEventDestroy_v2", event)  # the driver keeps it for the wait

    # ---- CuPy's arrays ----

    def view(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        base: Any,
        offset: int,
        strides: tuple[int, ...] | None,
    ) -> Any:
        start = self._pointer_to(base) if isinstance(base, Block) else base.data
        return import_cupy().ndarray(shape, dtype, start + offset, strides)

    def route(self, heap: Heap, library: str) -> Callable[[], object]:
        memory = import_cupy().cuda.memory

        def allocate(nbytes: int) -> Any:
            if (current := self.current_gpu()) != self.index:
                raise RuntimeError(
                    f"this arena is on GPU {self.index}, but CuPy is working on GPU {current}; "
                    f"use it inside `with cupy.cuda.Device({self.index}):`"
                )
            self.check_queue()
            return self._pointer_to(heap.adopt(nbytes))

        # cupy.cuda.using_allocator calls these too, but its blocks can only end in order.
        hooks = memory._get_thread_local_allocator, memory._set_thread_local_allocator
        cupy = per_thread.Library(library, *hooks, memory.alloc, memory.OutOfMemoryError)
        return per_thread.route(cupy, heap, allocate)

    def _pointer_to(self, block: Block) -> Any:
        return import_cupy().cuda.MemoryPointer(_memory_class()(block, self.index), 0)

    @contextmanager
    def activate(self) -> Iterator[None]:
        # Leaving a cupy.cuda.Device would make a context on GPU 0 for a thread that had none.
        with self._gpu:
            before = import_cupy().cuda.get_current_stream()
            try:
                with self.cupy_stream:  # so that a `with` of another stream inside returns to ours
                    yield
            finally:
                before.use()  # before CuPy 14.3, the end of a `with` undoes an earlier `use`

    def why_unreadable(self, array: Any) -> str | None:
        if array.data.device_id == self.index and self._is_stream_current():
            return None
        return (
            f"is a CuPy array, so it must be on GPU {self.index}, and the current stream must be "
            "the one that was current when the arena was made"
        )

    @staticmethod
    def is_array(x: object) -> bool:
        cupy = sys.modules.get("cupy")
        return cupy is not None and isinstance(x, cupy.ndarray)

    @staticmethod
    def address_of(array: Any) -> int:
        return array.data.ptr

    @staticmethod
    def owner_of(array: Any) -> Block | None:
        memory = array.data.mem
        return memory.block if isinstance(memory, _memory_class()) else None

    @staticmethod
    def to_host(array: Any) -> np.ndarray:
        return array.get()

    @staticmethod
    def isa_of(array: Any) -> str:
        return f"sm_{array.device.compute_capability}"


def array_over(
    memory: Any, index: int, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]
) -> Any:
    """An array over another library's `memory` on a GPU, which has a `ptr` and `nbytes` as a Block
    does. The array keeps it alive, and `owner_of` gives it back."""
    cupy = import_cupy()
    start = cupy.cuda.MemoryPointer(_memory_class()(memory, index), 0)
    return cupy.ndarray(shape, dtype, start, strides)


@functools.cache
def _memory_class() -> Any:
    base: Any = import_cupy().cuda.BaseMemory

    class BlockMemory(base):
        """Shared by an array and all its views. The Block inside does the freeing."""

        def __init__(self, block: Block, device_id: int) -> None:
            self.block = block
            self.ptr = block.ptr
            self.size = block.nbytes
            self.device_id = device_id

    return BlockMemory


@functools.cache
def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(
            "Arena(device='cuda') needs CuPy and a GPU: pip install 'pinarena[cuda]'"
        ) from error
    return cupy


def import_nvrtc() -> Any:
    """The binding of NVIDIA's run-time compiler that comes with CuPy. It needs no GPU."""
    try:
        from cupy_backends.cuda.libs import nvrtc

        nvrtc.getVersion()  # the library is loaded at its first call
    except (ImportError, RuntimeError, OSError) as error:
        raise RuntimeError(
            f"the cuda engine needs CuPy and NVRTC ({error}): pip install 'pinarena[cuda]'"
        ) from error
    return nvrtc
