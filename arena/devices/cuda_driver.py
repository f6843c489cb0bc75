"""Calls the CUDA driver through ctypes, in one context and from any thread."""

import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Mapping
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64
from ctypes import c_void_p as handle
from typing import Any, ClassVar

# As in cuda.h.
CU_EVENT_DISABLE_TIMING = 2
CU_STREAM_LEGACY, CU_STREAM_PER_THREAD = 1, 2
CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_NOT_READY = 2, 600

# Where launchers put a process's rank on its machine: Open MPI, MPICH and Intel MPI, MVAPICH, Cray
# PALS, torchrun and Slurm. Slurm is last, since the others may run inside one of its tasks.
_LOCAL_RANK_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "LOCAL_RANK",
    "SLURM_LOCALID",
)


class Driver:
    """The driver's functions. A subclass that needs more of them adds to `prototypes`."""

    prototypes: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "cuInit": (c_uint,),
        "cuGetErrorName": (c_int, POINTER(c_char_p)),
        "cuDeviceGetCount": (POINTER(c_int),),
        "cuDeviceGet": (POINTER(c_int), c_int),
        "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
        "cuDevicePrimaryCtxRetain": (POINTER(handle), c_int),
        "cuCtxGetCurrent": (POINTER(handle),),
        "cuCtxSetCurrent": (handle,),
        "cuCtxPushCurrent_v2": (handle,),
        "cuCtxPopCurrent_v2": (POINTER(handle),),
        "cuCtxGetDevice": (POINTER(c_int),),
        "cuCtxSynchronize": (),
        "cuMemGetInfo_v2": (POINTER(c_size_t), POINTER(c_size_t)),
        "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
        "cuMemFree_v2": (c_uint64,),
        "cuMemHostAlloc": (POINTER(handle), c_size_t, c_uint),
        "cuMemFreeHost": (handle,),
        "cuMemGetAllocationGranularity": (POINTER(c_size_t), handle, c_int),
        "cuMemAddressReserve": (POINTER(c_uint64), c_size_t, c_size_t, c_uint64, c_uint64),
        "cuMemAddressFree": (c_uint64, c_size_t),
        "cuMemcpyHtoDAsync_v2": (c_uint64, handle, c_size_t, handle),
        "cuMemcpyDtoHAsync_v2": (handle, c_uint64, c_size_t, handle),
        "cuMemcpyDtoDAsync_v2": (c_uint64, c_uint64, c_size_t, handle),
        "cuMemsetD8Async": (c_uint64, c_ubyte, c_size_t, handle),
        "cuStreamSynchronize": (handle,),
        "cuStreamWaitEvent": (handle, handle, c_uint),
        "cuEventCreate": (POINTER(handle), c_uint),
        "cuEventRecord": (handle, handle),
        "cuEventQuery": (handle,),
        "cuEventSynchronize": (handle,),
        "cuEventDestroy_v2": (handle,),
    }

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self._api = {name: library[name] for name in self.prototypes}
        for name, function in self._api.items():
            function.argtypes = self.prototypes[name]

    def status_of(self, name: str, *arguments: Any) -> int:
        return self._api[name](*arguments)

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.status_of(name, *arguments):
            raise self.error(name, status)

    def new(self, kind: Any, name: str, *arguments: Any) -> Any:
        """A call whose first argument receives its result."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return result

    def error(self, name: str, status: int) -> Exception:
        text = c_char_p()
        self._api["cuGetErrorName"](status, byref(text))
        kind = MemoryError if status == CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        return kind(f"{name} failed: {text.value.decode() if text.value else status}")


class DriverContext(Driver):
    """Makes each call in one context. The calling thread keeps the context that it had."""

    def __init__(self, library: ctypes.CDLL, context: int) -> None:
        super().__init__(library)
        self.context = context
        # These two never block, so they keep the GIL, which a busy thread would be slow to return.
        self._push = ctypes.PYFUNCTYPE(c_int, handle)(("cuCtxPushCurrent_v2", library))
        self._pop = ctypes.PYFUNCTYPE(c_int, POINTER(handle))(("cuCtxPopCurrent_v2", library))
        self._handle, self._popped = handle(context), ctypes.pointer(handle())

    def __enter__(self) -> None:
        """Makes it current, and with it its GPU for all users of the CUDA runtime."""
        if status := self._push(self._handle):
            raise self.error("cuCtxPushCurrent_v2", status)

    def __exit__(self, *_: object) -> None:
        self._pop(self._popped)

    def status_of(self, name: str, *arguments: Any) -> int:
        if status := self._push(self._handle):  # `with self` would add two Python calls
            return status
        try:
            return self._api[name](*arguments)
        finally:
            self._pop(self._popped)

    def call_inside(self, name: str, *arguments: Any) -> None:
        """As `call`, for several calls that share one `with` of the context."""
        if status := self._api[name](*arguments):
            raise self.error(name, status)

    def attribute(self, attribute: int) -> int:
        device = self.new(c_int, "cuCtxGetDevice")
        return self.new(c_int, "cuDeviceGetAttribute", attribute, device).value

    def memory_info(self) -> tuple[int, int]:
        """The GPU's free bytes, and all its bytes."""
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value


context_of = functools.cache(DriverContext)


def release_with(owner: object, release: Callable[..., object], *arguments: Any) -> None:
    """Calls `release` when `owner` goes, but not in a forked child, which cannot use CUDA."""
    process = os.getpid()
    weakref.finalize(owner, lambda: os.getpid() == process and release(*arguments)).atexit = False


@functools.cache
def load_library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def open_gpu(library: ctypes.CDLL, index: int | None) -> tuple[int, int]:
    """A GPU's index and its primary context, which is the one that the CUDA runtime uses.

    With no index, it is the GPU that this thread has chosen or used. If there is none, the ranks of
    a machine take its GPUs in turn, and each makes its own current, so that its arrays go there."""
    driver, rank = Driver(library), None
    driver.call("cuInit", 0)
    count = driver.new(c_int, "cuDeviceGetCount").value
    if index is None and driver.new(handle, "cuCtxGetCurrent"):
        index = driver.new(c_int, "cuCtxGetDevice").value
    elif index is None:
        rank = _local_rank()
        index = rank % count if rank and count else 0
    if index >= count:
        raise RuntimeError(f"there is no GPU {index}: this process sees {count}")
    device = driver.new(c_int, "cuDeviceGet", index)
    context = driver.new(handle, "cuDevicePrimaryCtxRetain", device)
    if rank is not None:
        driver.call("cuCtxSetCurrent", context)
    return index, context.value


def _local_rank() -> int | None:
    for name in _LOCAL_RANK_VARIABLES:
        if text := os.environ.get(name):
            if text == "-1":  # how PyTorch's users say that there are no ranks
                continue
            if not text.isdecimal():
                raise ValueError(f"Arena: cannot choose a GPU by {name}={text!r}, which is no rank")
            return int(text)
    return None
