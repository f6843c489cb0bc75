"""What the engine asks of the driver, and what it says when there is none."""

import dataclasses
import gc

import numpy as np
import pytest
from support.host_device import host_as_device
from support.models import builder, tiny_gpt, tokens
from support.processes import output_of

import graph
from graph import Builder, GraphError, optim


class Counts:
    def __init__(self, emulator):
        names = ("waits", "kernel_launches", "graph_launches", "live_handles")
        self._start = {name: emulator.variable(name).value for name in names}
        self._variable = emulator.variable

    def __getattr__(self, name):
        return self._variable(name).value - self._start[name]


def test_a_pass_waits_only_at_its_end_however_deep_it_is(emulator):
    waits = []
    for layers in (1, 3):
        g, counts = tiny_gpt("cuda", layers=layers), Counts(emulator)
        g.forward(**tokens(0))
        g.backward()
        waits.append(counts.waits)
    assert waits == [2, 2]


def test_a_step_is_one_graph_launch_and_frees_its_handles(emulator):
    gc.collect()
    whole, g = Counts(emulator), tiny_gpt("cuda")
    step = g.compile(optim.AdamW(g.parameters()))
    step(**tokens(0))
    counts, allocations = Counts(emulator), g.arena.stats().allocs
    step(**tokens(1))
    assert (counts.graph_launches, counts.kernel_launches, counts.waits) == (1, 0, 1)
    assert g.arena.stats().allocs == allocations
    step.profile(**tokens(0), repeat=1)
    del step
    gc.collect()
    assert whole.live_handles == 0


def test_provenance_says_emulated(emulator):
    tiny_gpt("cuda").forward(**tokens(0))
    expected = {"engine": "cuda", "device": "emulated", "isa": "sm_80", "threads": None}
    assert graph.provenance() == expected | {"portable_bits": True}


@pytest.mark.parametrize("change", [{"current_stream": lambda: 5}, {"index": 1}])
def test_a_cupy_input_that_is_out_of_order_with_the_engine_is_refused(emulator, change):
    with host_as_device(lambda *it: dataclasses.replace(emulator.emulated_device(*it), **change)):
        b = builder("cuda")
    step = b.build(b.input("x") + 1).compile()
    step(np.ones(3))
    with pytest.raises(GraphError, match="input 'x' is a CuPy array, so it must be on GPU"):
        step(emulator.to_device(np.ones(3)))


def test_the_per_thread_stream_is_refused(emulator):
    device = dataclasses.replace(emulator.emulated_device(), stream=2)
    with host_as_device(lambda *_: device), pytest.raises(GraphError, match="one stream for all"):
        Builder(engine="cuda")


def test_a_driver_error_is_raised(emulator):
    device = dataclasses.replace(emulator.emulated_device(), stream=64)
    with (
        host_as_device(lambda *_: device),
        pytest.raises(RuntimeError, match="cuMemsetD8Async failed"),
    ):
        Builder(engine="cuda")


_TRY = """
import os, sys
os.environ["CUDA_VISIBLE_DEVICES"] = ""
{}
import graph
try:
    graph.Builder(engine="cuda")
except RuntimeError as error:
    print(error)
"""


def test_without_cupy_the_error_says_how_to_get_it():
    said = output_of("-c", _TRY.format("sys.modules['cupy'] = None"))
    assert "needs CuPy" in said and "pip install 'pinarena[cuda]'" in said


def test_without_a_gpu_the_error_says_so():
    pytest.importorskip("cupy")
    said = output_of("-c", _TRY.format(""))
    assert "no usable GPU" in said and "nvidia-smi" in said
