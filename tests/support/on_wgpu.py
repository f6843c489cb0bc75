"""wgpu devices for tests. A machine with the package and no adapter fails them."""

import pytest

from arena import Arena
from arena.devices.wgpu import WgpuDevice
from graph import Builder
from graph.engines.wgpu import WgpuEngine

pytest.importorskip("wgpu")

PAGE = 1 << 16
SMALL_LIMITS = {
    "max-buffer-size": PAGE,
    "max-storage-buffer-binding-size": PAGE,
    "max-storage-buffers-per-shader-stage": 4,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
    "max-compute-workgroups-per-dimension": 7,
    "max-compute-invocations-per-workgroup": 64,
    "max-compute-workgroup-size-x": 64,
    "max-compute-workgroup-storage-size": 4096,
}
"""Far below those of any real adapter. wgpu enforces them."""


def small_device():
    return WgpuDevice.open(0, SMALL_LIMITS)


def within_small_limits(seed=0):
    """A Builder, which `support.models` takes in place of an engine's name."""
    return Builder(Arena(device=small_device(), poison=True), "wgpu", seed)


def new_engine(small=False):
    return WgpuEngine(Arena(device=small_device() if small else "wgpu", poison=True))
