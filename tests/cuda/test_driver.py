"""What the engine asks of the driver, and what it says when there is none."""

import dataclasses
import gc
from unittest import mock

import numpy as np
import pytest
from support.host_device import host_as_device
from support.models import (
    assert_same_bits,
    builder,
    rows,
    tiny_gpt,
    tiny_mlp,
    tokens,
    uncompiled_step,
)
from support.processes import output_of

import graph
from graph import Builder, GraphError, Parameter, ops, optim
from graph.engines.cuda.driver import Gpu, Stream


def test_a_pass_waits_only_at_its_end_however_deep_it_is(emulator):
    waits = []
    for layers in (1, 3):
        g, counts = tiny_gpt("cuda", layers=layers), emulator.Counts()
        g.forward(**tokens(0))
        g.backward()
        waits.append(counts.waits)
    assert waits == [2, 2]


def test_a_step_is_one_graph_launch_and_frees_its_handles(emulator):
    gc.collect()
    whole, g = emulator.Counts(), tiny_gpt("cuda")
    step = g.compile(optim.AdamW(g.parameters()))
    step(**tokens(0))
    counts, allocations = emulator.Counts(), g.arena.stats().allocs
    step(**tokens(1))
    assert (counts.graph_launches, counts.kernel_launches, counts.waits) == (1, 0, 1)
    assert g.arena.stats().allocs == allocations
    step.profile(**tokens(0), repeat=1)
    del step
    gc.collect()
    assert whole.live_handles == 0


def test_a_step_with_several_outputs_is_one_download_and_one_wait(emulator):
    def build(engine):
        b = builder(engine)
        logits = b.input("x") @ Parameter(np.arange(6.0).reshape(2, 3))
        g = b.build(ops.cross_entropy(logits, b.input("y")), logits, ops.argmax(logits, -1))
        return g.compile(optim.SGD(g.parameters(), 0.1))

    step, native, batch = build("cuda"), build("native"), {"x": np.eye(2), "y": np.array([0, 2])}
    step(**batch), native(**batch)
    counts = emulator.Counts()
    assert_same_bits(step(**batch), native(**batch))
    assert (counts.downloads, counts.waits, counts.pageable_copies) == (1, 1, 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_training_has_the_same_bits_when_the_stream_runs_behind_the_host(emulator, compiled):
    losses = []
    for behind in (False, True):
        with emulator.setting(behind=behind):
            g = tiny_gpt("cuda", dropout=0.1)
            g.arena.poison = True
            opt = optim.AdamW(g.parameters())
            step = g.compile(opt) if compiled else uncompiled_step(g, opt)
            losses.append([step(**tokens(turn)) for turn in range(3)])
    assert_same_bits(*losses)


def test_a_graph_is_built_with_no_capture_which_another_threads_wait_would_end(emulator):
    with mock.patch.object(Gpu, "call", autospec=True, side_effect=Gpu.call) as call:
        tiny_mlp(engine="cuda").compile()(**rows(0))
    names = {it.args[1] for it in call.call_args_list}
    assert "cuGraphAddKernelNode_v2" in names and not any("Capture" in name for name in names)


def test_a_profile_counts_no_time_in_which_the_gpu_waits_for_the_host(emulator):
    g = tiny_mlp(engine="cuda")
    step = g.compile(optim.SGD(g.parameters(), 0.1))
    step(**rows(0))
    with mock.patch.object(Stream, "timed", autospec=True, side_effect=Stream.timed) as timed:
        profile = step.profile(**rows(0), repeat=1)
    kernels = [len(group) for it in timed.call_args_list for group in it.args[1]]
    # On the emulator's clock a kernel takes a microsecond, and the host takes five to queue it.
    assert kernels and [round(row.seconds * 1e6) for row in profile.rows] == kernels


def test_provenance_says_emulated(emulator):
    tiny_gpt("cuda").forward(**tokens(0))
    expected = {"engine": "cuda", "device": "emulated", "isa": "sm_80", "threads": None}
    assert graph.provenance() == expected | {"portable_bits": True}


@pytest.mark.parametrize("change", [{"current_stream": lambda: 5}, {"index": 1}])
def test_a_cupy_input_that_is_out_of_order_with_the_engine_is_refused(emulator, change):
    with host_as_device(lambda _: emulator.emulated_device(**change)):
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


def test_a_driver_that_is_too_old_is_named():
    library = mock.NonCallableMock(spec=[*Gpu.prototypes.keys() - {"cuEventElapsedTime_v2"}])
    with pytest.raises(RuntimeError, match=r"CUDA 13, .* lacks cuEventElapsedTime_v2"):
        Gpu(library, 1)


_LOAD_AT_EXIT = """
import atexit, threading, types
from graph.engines.cuda import compiler, driver
compiler.binary = lambda text, arch: b""
gpu = types.SimpleNamespace(_modules={}, _loading=threading.Lock(), arch=80, new=lambda *_: None)
@atexit.register
def load():
    driver.Gpu.load(gpu, {compiler.Module("norm", 32), compiler.Module("pool", 32)})
    print(*[it.name for it in gpu._modules])
"""


def test_modules_are_compiled_after_the_main_thread_has_ended():
    assert output_of("-c", _LOAD_AT_EXIT).split() == ["norm", "pool"]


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
