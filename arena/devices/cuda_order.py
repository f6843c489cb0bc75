"""Orders two streams of one GPU, for a library that has streams of its own."""

from ctypes import POINTER, c_uint
from ctypes import c_void_p as handle
from functools import cache

from arena.devices.cuda import CudaDevice
from arena.devices.cuda_driver import DriverContext

CU_EVENT_DISABLE_TIMING = 2  # as in cuda.h


class _Events(DriverContext):
    prototypes = {  # noqa: RUF012
        **DriverContext.prototypes,
        "cuEventCreate": (POINTER(handle), c_uint),
        "cuEventRecord": (handle, handle),
        "cuStreamWaitEvent": (handle, handle, c_uint),
        "cuEventDestroy_v2": (handle,),
    }


_events = cache(_Events)


def order(device: CudaDevice, first: int, then: int) -> None:
    """What is queued on the stream `then` from now on runs after what `first` has now. The host
    does not wait."""
    driver = _events(device.driver, device.context)
    event = driver.new(handle, "cuEventCreate", CU_EVENT_DISABLE_TIMING)
    try:
        driver.call("cuEventRecord", event, first)
        driver.call("cuStreamWaitEvent", then, event, 0)
    finally:
        driver.call("cuEventDestroy_v2", event)  # the driver keeps it for the wait
