"""An arena over one slab of device memory, as CuPy's allocator. CuPy is imported only when used."""

import ctypes
import functools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from arena._shim import Block, Heap
from arena.sizes import format_size

# Device memory cannot be reserved without being committed, so with no capacity an arena leaves
# the rest to cuBLAS, to CuPy's own pool and to other processes.
_DEFAULT_SHARE_OF_FREE_MEMORY = 0.5


@dataclass(frozen=True)
class DeviceSlab:
    """Device memory, and the driver calls that fill it. The C core reads the addresses."""

    ptr: int
    nbytes: int
    device_id: int
    context: int
    stream: int
    push_context: int  # cuCtxPushCurrent
    pop_context: int  # cuCtxPopCurrent
    memset32: int  # cuMemsetD32Async
    current_stream: Callable[[], int]
    owners: object  # whatever keeps the memory and the stream alive
    driver: Any = None  # libcuda
    activate: Callable[[], AbstractContextManager[None]] = nullcontext
    """Makes the device and the stream CuPy's current ones, in this thread."""


def open_slab(device: str, capacity: int | None) -> DeviceSlab:
    """Allocates a slab on "cuda" or "cuda:N", bound to the stream that is current there."""
    match = re.fullmatch(r"cuda(?::(\d+))?", device) if isinstance(device, str) else None
    if not match:
        raise ValueError(f"Arena: the device is 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    return allocate_slab(int(match[1]) if match[1] else None, capacity)


def allocate_slab(device_id: int | None, capacity: int | None) -> DeviceSlab:
    """The one function here that needs a GPU."""
    cuda = import_cupy().cuda
    try:
        device = cuda.Device(device_id)
        free_bytes, _ = device.mem_info
        driver = _load_driver()
    except (RuntimeError, OSError) as error:
        raise RuntimeError(
            f"Arena(device='cuda') found no usable GPU ({error}). It needs an NVIDIA GPU that "
            "`nvidia-smi` lists, and a driver as new as CuPy's CUDA. Without one, use device='cpu'."
        ) from error
    nbytes = capacity or int(free_bytes * _DEFAULT_SHARE_OF_FREE_MEMORY)
    if nbytes > free_bytes:
        raise MemoryError(
            f"Arena: a capacity of {format_size(nbytes)} is more than the "
            f"{format_size(free_bytes)} that is free on GPU {device.id}"
        )
    with device:
        memory = cuda.Memory(nbytes)
        stream = cuda.get_current_stream()
        context = cuda.driver.ctxGetCurrent()

    @contextmanager
    def activate() -> Iterator[None]:
        with cuda.Device(device.id), stream:  # a Device object cannot be shared between threads
            yield

    return DeviceSlab(
        ptr=memory.ptr,
        nbytes=nbytes,
        device_id=device.id,
        context=context,
        stream=stream.ptr,
        push_context=address_of(driver.cuCtxPushCurrent_v2),
        pop_context=address_of(driver.cuCtxPopCurrent_v2),
        memset32=address_of(driver.cuMemsetD32Async),
        current_stream=lambda: cuda.get_current_stream().ptr,
        owners=(memory, stream),
        driver=driver,
        activate=activate,
    )


def slab_of(arena: Any) -> DeviceSlab:
    """For those who queue work of their own in order with a device arena's."""
    if arena._slab is None:
        raise ValueError(f"{arena!r} is not on a device")
    return arena._slab


def address_of(function: Any) -> int:
    """The address of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def route(heap: Heap, slab: DeviceSlab) -> Callable[[], object]:
    """Makes `heap` CuPy's allocator in this thread. Returns a function that undoes that."""
    memory = import_cupy().cuda.memory

    def allocate(nbytes: int) -> Any:
        # A freed block is issued again at once, which is safe only in the order of one stream.
        if slab.current_stream() != slab.stream:
            raise RuntimeError(
                "this arena is bound to the CUDA stream that was current when it was made; "
                "make one arena for each stream"
            )
        return _pointer(slab, heap.adopt(nbytes), 0)

    # These are what cupy.cuda.using_allocator calls; install() needs them without the `with`.
    previous = memory._get_thread_local_allocator()
    memory._set_thread_local_allocator(allocate)
    return lambda: memory._set_thread_local_allocator(previous)


def view(
    slab: DeviceSlab,
    block: Block,
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, ...] | None,
) -> Any:
    """A CuPy array over a block."""
    return import_cupy().ndarray(shape, dtype, _pointer(slab, block, offset), strides)


def is_array(x: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(x, cupy.ndarray)


def block_of(array: Any) -> Block | None:
    memory = array.data.mem
    return memory.block if isinstance(memory, _memory_class()) else None


def _pointer(slab: DeviceSlab, block: Block, offset: int) -> Any:
    return import_cupy().cuda.MemoryPointer(_memory_class()(block, slab.device_id), offset)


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
