"""An NVIDIA GPU and one of its streams. Only this file uses CuPy, and imports it when asked."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from arena._shim import CUDA_FILL, Block, Heap
from arena.adapters import per_thread
from arena.devices.base import Device, Slab
from arena.devices.cuda_driver import CU_STREAM_PER_THREAD, DriverContext, FillContext
from arena.sizes import format_size

_ALIGNMENT = 512
# Device memory cannot be reserved without being committed, so with no capacity an arena leaves
# the rest to cuBLAS, to CuPy's own pool and to other processes.
_DEFAULT_SHARE_OF_FREE_MEMORY = 0.5

_driver_context = functools.cache(DriverContext)


@dataclass(frozen=True)
class CudaDevice(Device):
    name = "cuda"
    libraries = ("cupy",)

    index: int
    driver: ctypes.CDLL
    context: int
    stream: int
    cupy_stream: Any = None
    """It keeps `stream` alive."""

    @classmethod
    def open(cls, index: int | None) -> Self:
        """Its queue is the stream that is current on that GPU now."""
        cuda = import_cupy().cuda
        try:
            with cuda.Device(index) as gpu:
                _ = gpu.mem_info  # the first call on a GPU makes its context current
                stream, context = cuda.get_current_stream(), cuda.driver.ctxGetCurrent()
            return cls(gpu.id, _load_driver(), context, stream.ptr, stream)
        except (RuntimeError, OSError) as error:
            raise RuntimeError(
                f"Arena(device='cuda') found no usable GPU ({error}). It needs an NVIDIA GPU that "
                "`nvidia-smi` lists, and a driver as new as CuPy's CUDA. Without one, use "
                "device='cpu'."
            ) from error

    @property
    def location(self) -> str:
        return f"cuda:{self.index} stream {self.stream}"

    def current_stream(self) -> int:
        """The stream to which CuPy sends this thread's work."""
        return import_cupy().cuda.get_current_stream().ptr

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
        ptr, nbytes, memory = self.allocate(capacity)
        fill = FillContext.of(self.driver, self.context, self.stream)
        owner = memory, fill, self
        return Slab(nbytes, ptr, _ALIGNMENT, CUDA_FILL, ctypes.addressof(fill), owner)

    def allocate(self, capacity: int | None) -> tuple[int, int, object]:
        """Memory straight from the driver: its address, its size and its owner."""
        cuda = import_cupy().cuda
        with cuda.Device(self.index) as gpu:
            free_bytes, _ = gpu.mem_info
            nbytes = capacity or int(free_bytes * _DEFAULT_SHARE_OF_FREE_MEMORY)
            if nbytes > free_bytes:
                raise MemoryError(
                    f"Arena: a capacity of {format_size(nbytes)} is more than the "
                    f"{format_size(free_bytes)} that is free on GPU {self.index}"
                )
            memory = cuda.Memory(nbytes)
        return memory.ptr, nbytes, memory

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        with self.activate():
            array = import_cupy().empty(shape, dtype)
        self.fill(array.data.ptr, array.nbytes, 0)
        return array

    # ---- Copies and fills ----

    def upload(self, target: int, source: np.ndarray) -> None:
        if source.nbytes:
            self._enqueue("cuMemcpyHtoDAsync_v2", target, source.ctypes.data, source.nbytes)

    def download(self, target: np.ndarray, source: int) -> None:
        self.download_all([(target, source)])

    def download_all(self, copies: Sequence[tuple[np.ndarray, int]]) -> None:
        for target, source in copies:
            if target.nbytes:
                self._enqueue("cuMemcpyDtoHAsync_v2", target.ctypes.data, source, target.nbytes)
        self.synchronize()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            self._enqueue("cuMemcpyDtoDAsync_v2", target, source, nbytes)

    def fill(self, target: int, nbytes: int, byte: int) -> None:
        if nbytes:
            self._enqueue("cuMemsetD8Async", target, byte, nbytes)

    def synchronize(self) -> None:
        self._enqueue("cuStreamSynchronize")

    def _enqueue(self, function: str, *arguments: int) -> None:
        _driver_context(self.driver, self.context).call(function, *arguments, self.stream)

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
            # A freed block is issued again at once, which is safe only in the order of one stream.
            if self.current_stream() != self.stream:
                raise RuntimeError(
                    "this arena is bound to the CUDA stream that was current when it was made; "
                    "make one arena for each stream"
                )
            return self._pointer_to(heap.adopt(nbytes))

        # cupy.cuda.using_allocator calls these too, but its blocks can only end in order.
        hooks = memory._get_thread_local_allocator, memory._set_thread_local_allocator
        cupy = per_thread.Library(library, *hooks, memory.alloc, memory.OutOfMemoryError)
        return per_thread.route(cupy, heap, allocate)

    def _pointer_to(self, block: Block) -> Any:
        return import_cupy().cuda.MemoryPointer(_memory_class()(block, self.index), 0)

    @contextmanager
    def activate(self) -> Iterator[None]:
        # CuPy's Device objects cannot be shared between threads, so each call makes one.
        with import_cupy().cuda.Device(self.index), self.cupy_stream:
            yield

    def refusal(self, array: Any) -> str | None:
        if array.data.device_id == self.index and self.current_stream() == self.stream:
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
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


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
