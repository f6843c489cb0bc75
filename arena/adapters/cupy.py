"""The old home of `CudaDevice.is_array`, until graph/engines/arrays.py uses `devices.to_host`."""

from arena.devices.cuda import CudaDevice

is_array = CudaDevice.is_array
