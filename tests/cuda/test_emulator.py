"""The emulator can fail: it shows a missing barrier, a divergent one, and a step out of bounds."""

import os
import struct

import numpy as np
import pytest
from support.processes import ROOT, python

from graph.engines.cuda import compiler
from graph.engines.cuda.driver import Command, Stream, gpu_of, handle

SOURCE = """
#define KERNEL extern "C" __global__ void
KERNEL shift(long long *x, long long waiting) {
    __shared__ long long shared[64];
    shared[threadIdx.x] = 0;
    __syncthreads();
    shared[threadIdx.x] = x[threadIdx.x];
    if (threadIdx.x < waiting) __syncthreads();
    x[threadIdx.x] = threadIdx.x ? shared[threadIdx.x - 1] : 0;
}
"""
SHIFTED = list(range(64))


def shift(emulator, waiting, length=64):
    """Each of 64 threads takes its neighbour's element. The first `waiting` wait for it."""
    device, x = emulator.emulated_device(), np.arange(1, length + 1)
    gpu = gpu_of(device.driver, device.context)
    module = gpu.new(handle, "cuModuleLoadData", compiler.binary(SOURCE, gpu.arch))
    kernel = gpu.new(handle, "cuModuleGetFunction", module, b"shift")
    arguments = struct.pack("qq", x.ctypes.data, waiting)
    Stream(gpu, device.stream).launch(Command(kernel, 1, 64, arguments))
    return x.tolist()


@pytest.mark.parametrize("backwards", [False, True])
def test_a_missing_barrier_shows_in_one_order(emulator, backwards):
    emulator.variable("backwards").value = backwards
    assert shift(emulator, waiting=64) == SHIFTED
    assert (shift(emulator, waiting=0) == SHIFTED) == (not backwards)


def test_a_barrier_that_some_threads_miss_is_an_error(emulator):
    with pytest.raises(RuntimeError, match="barrier"):
        shift(emulator, waiting=40)


@pytest.mark.sanitized
def test_a_step_out_of_bounds_stops_the_process():
    assert "libasan" in os.environ["LD_PRELOAD"]
    script = f"""
import sys
sys.path[:0] = {[str(ROOT / "tests"), str(ROOT / "tests" / "cuda")]!r}
from support.emulator import device
from test_emulator import shift
with device.emulated():
    shift(device, 64, int(sys.argv[1]))
"""
    assert python("-c", script, "64").returncode == 0
    assert "heap-buffer-overflow" in python("-c", script, "63").stderr
