"""wgpu devices for tests. A machine with the package and no adapter fails them."""

import pytest

from arena import Arena
from arena.devices.wgpu import WgpuDevice
from arena.devices.wgpu.adapter import Limits
from graph import Builder
from graph.engines.wgpu import WgpuEngine
from graph.engines.wgpu.launches import LOWERINGS
from graph.engines.wgpu.lowering import Lowering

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


GPU_LIMITS = Limits(1 << 31, bindings=8, threads=256, groups=65535, argument_alignment=256)


def lowered(case, limits=GPU_LIMITS):
    """What a launch becomes on a GPU, from shapes alone."""
    to = Lowering(limits)
    LOWERINGS[case.kernel](to, case.outs, case.ins, case.params)
    return to


def small_device():
    return WgpuDevice.open(0, SMALL_LIMITS)


def within_small_limits(seed=0):
    """A Builder, which `support.models` takes in place of an engine's name."""
    return Builder(Arena(device=small_device(), poison=True), "wgpu", seed)


def new_engine(small=False):
    return WgpuEngine(Arena(device=small_device() if small else "wgpu", poison=True))
