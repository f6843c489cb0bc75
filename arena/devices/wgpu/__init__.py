"""A GPU of any maker, through wgpu. Importing this needs neither wgpu nor a GPU."""

from arena.devices.wgpu.device import WgpuDevice

__all__ = ["WgpuDevice"]
