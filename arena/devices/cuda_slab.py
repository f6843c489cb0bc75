"""An arena's memory on a GPU: its whole capacity at once, or addresses that get it as they fill.

The second kind uses CUDA's virtual memory management, and cannot be reached from another GPU or by
IPC. Only `trim` gives its memory back, and only above the offset. A dead array that lay there then
has an illegal address.
"""

import ctypes
from ctypes import CFUNCTYPE, Structure, addressof, byref, c_int, c_size_t, c_ubyte, c_uint64
from ctypes import c_void_p as handle

from arena._shim import CUDA_COMMIT, CUDA_FILL, CUDA_GRANULES_PER_PIECE
from arena.devices.base import Slab
from arena.devices.cuda_driver import DriverContext, release_with
from arena.sizes import format_size

_ALIGNMENT = 512

# As in cuda.h.
CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102
CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3
CU_MEM_ALLOC_GRANULARITY_MINIMUM = 0
CU_MEM_ALLOCATION_TYPE_PINNED = 1
CU_MEM_LOCATION_TYPE_DEVICE = 1


class CUmemLocation(Structure):
    _fields_ = [("type", c_int), ("id", c_int)]


class CUmemAccessDesc(Structure):
    _fields_ = [("location", CUmemLocation), ("flags", c_int)]


class CUmemAllocationProp(Structure):
    _fields_ = [
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", CUmemLocation),
        ("win32HandleMetaData", handle),
        ("allocFlags", c_ubyte * 8),
    ]


FUNCTIONS = (
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuCtxSynchronize",
    "cuMemsetD32Async",
    "cuMemCreate",
    "cuMemRelease",
    "cuMemMap",
    "cuMemSetAccess",
    "cuMemUnmap",
)


class SlabContext(Structure):
    """`cuda_slab` of csrc/bindings/arena_cuda.h."""

    _fields_ = [
        ("context", handle),
        ("stream", handle),
        ("base", c_uint64),
        ("granularity", c_size_t),
        ("committed", c_size_t),
        ("properties", ctypes.POINTER(CUmemAllocationProp)),
        ("access", ctypes.POINTER(CUmemAccessDesc)),
        *[(name, handle) for name in FUNCTIONS],
    ]


_commit = CFUNCTYPE(c_size_t, ctypes.POINTER(SlabContext), c_size_t)(CUDA_COMMIT)


def allocate_slab(
    gpu: DriverContext, index: int, stream: int, capacity: int | None, stream_owner: object
) -> Slab:
    functions = {name: ctypes.cast(gpu.library[name], handle) for name in FUNCTIONS}
    context = SlabContext(gpu.context, stream, **functions)
    if capacity:
        nbytes, commit, release = _allocate(gpu, index, context, capacity), 0, _free
    else:
        nbytes, commit, release = _reserve(gpu, index, context), CUDA_COMMIT, _unreserve
    slab = Slab(
        nbytes, context.base, _ALIGNMENT, CUDA_FILL, addressof(context), stream_owner, commit
    )
    release_with(slab, release, gpu, context, nbytes)
    return slab


def _allocate(gpu: DriverContext, index: int, context: SlabContext, capacity: int) -> int:
    free_bytes, _ = gpu.memory_info()
    if capacity > free_bytes:
        raise MemoryError(
            f"Arena: a capacity of {format_size(capacity)} is more than the "
            f"{format_size(free_bytes)} that is free on GPU {index}"
        )
    context.base = gpu.new(c_uint64, "cuMemAlloc_v2", capacity)
    return capacity


def _free(gpu: DriverContext, context: SlabContext, nbytes: int) -> None:
    gpu.call("cuCtxSynchronize")
    gpu.call("cuMemFree_v2", context.base)


def _reserve(gpu: DriverContext, index: int, context: SlabContext) -> int:
    """Takes addresses for all of the GPU's memory, in whole pieces, and returns how many."""
    if not gpu.attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED):
        raise RuntimeError(
            f"Arena: GPU {index} cannot commit memory as an arena fills. "
            "Give a capacity, as in Arena('8GiB', device='cuda')."
        )
    location = CUmemLocation(CU_MEM_LOCATION_TYPE_DEVICE, index)
    properties = CUmemAllocationProp(CU_MEM_ALLOCATION_TYPE_PINNED, location=location)
    context.properties = ctypes.pointer(properties)
    context.access = ctypes.pointer(CUmemAccessDesc(location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE))
    context.granularity = gpu.new(
        c_size_t,
        "cuMemGetAllocationGranularity",
        byref(properties),
        CU_MEM_ALLOC_GRANULARITY_MINIMUM,
    )
    piece = CUDA_GRANULES_PER_PIECE * context.granularity
    nbytes = -(-gpu.memory_info()[1] // piece) * piece
    context.base = gpu.new(c_uint64, "cuMemAddressReserve", nbytes, context.granularity, 0, 0)
    return nbytes


def _unreserve(gpu: DriverContext, context: SlabContext, nbytes: int) -> None:
    _commit(context, 0)
    gpu.call("cuMemAddressFree", context.base, nbytes)
