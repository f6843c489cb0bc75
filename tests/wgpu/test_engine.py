"""Graphs and compiled steps on the wgpu engine."""

import numpy as np
import pytest
from gpt import GPT, Config
from support.models import (
    Cube,
    assert_clean,
    assert_same_bits,
    builder,
    rows,
    tiny_gpt,
    tiny_mlp,
    tokens,
    uncompiled_step,
)
from support.on_wgpu import PAGE, WgpuDevice, within_small_limits
from support.processes import output_of
from train_gpt import BATCH, CONTEXT, PEAK_LR

import graph
from arena import Arena
from graph import Builder, GraphError, Parameter, nn, ops, optim
from graph.engines.errors import BadIndexError
from graph.engines.wgpu.launcher import Launcher


def losses(g, batches, compiled=True, lr=1e-2):
    opt = optim.AdamW(g.parameters(), lr=lr, max_grad_norm=1.0)
    step = g.compile(opt) if compiled else uncompiled_step(g, opt)
    return np.array([step(**batch) for batch in batches])


def test_the_demos_gpt_follows_the_losses_of_the_cpu():
    found = []
    for engine in ("native", "wgpu"):
        b = Builder(engine=engine)
        g = b.build(ops.cross_entropy(GPT(Config(96, CONTEXT))(b.input("x")), b.input("y")))
        batches = [tokens(turn % 2, BATCH, CONTEXT, 40) for turn in range(5)]
        found.append(losses(g, batches, lr=PEAK_LR))
    assert found[0][-1] < found[0][0] - 0.5
    np.testing.assert_allclose(found[1], found[0], rtol=0, atol=1e-4)


def test_dropout_has_the_cpus_masks_and_every_way_to_run_has_the_same_bits():
    batches = [tokens(turn % 2) for turn in range(4)]
    cpu, walked, compiled = (
        losses(tiny_gpt(engine, dropout=0.1), batches, compiled)
        for engine, compiled in [("native", True), ("wgpu", False), ("wgpu", True)]
    )
    np.testing.assert_allclose(compiled, cpu, rtol=1e-5)
    assert_same_bits(walked, compiled)


@pytest.mark.parametrize("compiled", [False, True])
def test_small_limits_change_no_bit(compiled, monkeypatch):
    """Tensors lie across pages, a grid takes many dispatches, and some need too many bindings."""
    staged, stage = [], Launcher._staged
    monkeypatch.setattr(Launcher, "_staged", lambda *it: staged.append(it) or stage(*it))
    batches, graphs = [tokens(turn, 16, 12, 100) for turn in range(2)], []
    for b in (builder("wgpu"), within_small_limits()):
        rng = np.random.default_rng(0)
        hidden = ops.relu(ops.layer_norm(nn.Embedding(100, 90, rng=rng)(b.input("x"))))
        graphs.append(b.build(ops.cross_entropy(nn.Linear(90, 100, rng=rng)(hidden), b.input("y"))))
    assert_same_bits(*[losses(g, batches, compiled) for g in graphs])
    assert staged and graphs[1].arena.stats().high_water > 4 * PAGE


def test_the_shaders_and_tiles_that_hardware_gets_have_the_same_bits(monkeypatch):
    """Its formulas guard against a flush of subnormals, and its tiles are for many cores."""
    own, device = tiny_gpt("wgpu", layers=1), WgpuDevice(0, ())
    monkeypatch.setattr(device.adapter, "software", False)
    monkeypatch.setattr(device.adapter, "limits", device.adapter.limits._replace(cores=64))
    other = tiny_gpt(lambda seed: Builder(Arena(device=device), "wgpu", seed), layers=1)
    assert_same_bits(*[losses(g, [tokens(0), tokens(1)]) for g in (own, other)])


def test_operands_that_no_kernel_can_bind_are_refused_and_the_engine_goes_on():
    b = within_small_limits()
    g = b.build(b.input("x") + 1)
    with pytest.raises(GraphError, match=r"add.*span 384.*binds at most 4 buffers of 64"):
        g.forward(np.ones(3 * PAGE // 4, "f4"))
    assert g.forward(np.ones(PAGE // 3, "f4")).sum() == PAGE // 3 * 2
    assert_clean(g.arena)


def test_a_step_is_one_submission_and_one_read(monkeypatch):
    import wgpu.backends.wgpu_native as native

    b, calls = builder("wgpu"), []
    logits = GPT(Config(19, 12, 24, 2, 3))(b.input("x"))
    g = b.build(ops.cross_entropy(logits, b.input("y")), logits[:, -1], logits > 0)
    step = g.compile(optim.AdamW(g.parameters(), max_grad_norm=1.0))
    step(**tokens(0))
    for kind, name in [(native.GPUQueue, "submit"), (native.GPUBuffer, "map_async")]:
        method = getattr(kind, name)

        def counted(*arguments, name=name, method=method, **options):
            calls.append(name)
            return method(*arguments, **options)

        monkeypatch.setattr(kind, name, counted)
    allocations = g.arena.stats().allocs
    _, last, positive = step(**tokens(1))
    assert calls == ["submit", "map_async"] and g.arena.stats().allocs == allocations
    assert_same_bits(last > 0, positive[:, -1])


@pytest.mark.parametrize("bad", [19, -1, 2**31, 2**32 + 1, -(2**32), 2**63 - 1])
def test_an_id_is_checked_in_all_its_bits(bad):
    b = builder("wgpu")
    g = b.build(nn.Embedding(19, 4)(b.input("ids")))
    with pytest.raises(BadIndexError, match=rf"embedding#\d+: id {bad} is out of range.* below 19"):
        g.forward(np.array([[1, 2], [bad, 77]]))
    assert g.forward(np.array([18])).shape == (1, 4)


def test_integers_keep_64_bits_and_bools_keep_their_neighbours():
    x, mask = np.array([2**40 + 3, -(2**62), 7, 2**31, -1]), np.arange(35).reshape(5, 7) % 3 == 0

    def run(engine):
        b = builder(engine)
        n, m = b.input("n"), b.input("m")
        joined = ops.concatenate([m[1:, 2::2], ~m[:4, :1], (n[:4] > 5)[:, None]], 1)
        outputs = n * 3 // 2, n.sum(), n.max(), ops.argsort(n), joined, ops.where(m[:, 0], n, -n)
        return b.build(*outputs).forward(x, mask)

    assert_same_bits(run("wgpu"), run("native"))


def test_a_tensor_past_32_bit_indices_is_refused():
    b = builder("wgpu")
    g = b.build(ops.broadcast_to(b.input("x"), (2**31,)).sum())
    with pytest.raises(GraphError, match=r"sum.*index of 2,147,483,648.*end at 2\*\*31 - 1"):
        g.forward(np.ones(1, "f4"))


def test_float64_is_refused_and_python_floats_are_float32():
    b, wide = builder("wgpu"), np.ones((2, 2))
    x, w = b.input("x"), Parameter(wide, "w")
    for value, what in [(x @ w, "parameter 'w'"), (x + wide, "used as a constant")]:
        with pytest.raises(GraphError, match=f"{what} is float64, which the wgpu engine lacks"):
            b.build(value)
    assert isinstance(w.data, np.ndarray)
    with pytest.raises(GraphError, match="input 'x' is float64, which the wgpu engine lacks"):
        b.build(x + 1).forward(wide)
    with pytest.raises(GraphError, match="no matmul in float64"):
        b.build(x.astype("float64") @ x).forward(wide.astype("f4"))
    assert_same_bits(b.build(x * [0.5, 2.0]).forward([1.0, 3.0]), np.float32([0.5, 6]))
    narrow = b.build(x * Parameter(wide.astype("f4")))  # an input takes the model's dtype
    assert narrow.forward(wide).dtype == "float32"


@pytest.mark.parametrize("compiled", [False, True])
def test_a_custom_node_computes_with_numpy(compiled):
    batches = [rows(turn) for turn in range(3)]
    graphs = [tiny_mlp(Cube, engine) for engine in ("wgpu", "native")]
    np.testing.assert_allclose(*[losses(g, batches, compiled) for g in graphs], rtol=1e-5)
    assert "Cube ran on the host" in graphs[0].engine.fallbacks


def test_parameters_and_inputs_stay_on_the_device():
    b, w = builder("wgpu"), Parameter(np.float32([[1, 2], [3, 4]]))
    g = b.build((b.input("x") @ w).sum())
    g.forward(b.arena.array(np.int32([[1, 9, 2]]))[:, ::2])
    g.backward()
    w.data -= 0.5 * w.grad
    w.data = w.data.T
    assert w.data.device is w.grad.device and w.data.tolist() == [[0.5, 2], [1.5, 3]]
    other = within_small_limits().arena.zeros((1, 2))
    with pytest.raises(GraphError, match=r"input 'x' is on wgpu:0 max-.*not on wgpu:0$"):
        g.forward(other)


def test_check_finds_the_node_that_made_a_nan():
    b = Builder(engine="wgpu", check=True)
    with pytest.raises(GraphError, match=r"log#\d+.*NaN"):
        b.build(ops.log(b.input("x") - 2).sum()).forward(np.float32([3, 1]))


def test_provenance_and_a_profile_name_the_adapter_and_say_if_it_is_software():
    import wgpu

    g = tiny_mlp(engine="wgpu")
    step = g.compile(optim.SGD(g.parameters(), lr=0.1))
    profile, ran = step.profile(**rows(0), repeat=2), graph.provenance()
    kinds = {
        it.info["device"]: it.info["adapter_type"] for it in wgpu.gpu.enumerate_adapters_sync()
    }
    assert (ran["engine"], ran["portable_bits"]) == ("wgpu", False)
    assert ran["software"] == (kinds[ran["device"]] == "CPU") == ("software" in str(profile))
    assert len(profile.rows) == len(step.plan.trace.instructions)
    assert all(row.seconds > 0 for row in profile.rows)


def test_a_host_arena_is_refused():
    with pytest.raises(GraphError, match=r"needs an Arena\(device='wgpu'\)"):
        Builder(Arena(), "wgpu")


_LOSE_THE_DEVICE = """
import numpy as np
from wgpu.backends.wgpu_native._ffi import lib
from graph import Builder, Parameter
b, p = Builder(engine="wgpu"), Parameter(np.ones(3, "f4"))
g = b.build(b.input("x") + p)
g.forward(np.ones(3, "f4"))
lib.wgpuDeviceDestroy(g.engine._adapter._device._internal)
for attempt in lambda: g.forward(np.ones(3, "f4")), lambda: np.array(p.data):
    try:
        attempt()
    except Exception as error:
        print("device is lost" in str(error))
"""


def test_a_lost_device_is_an_error_and_gives_no_stale_result():
    assert output_of("-c", _LOSE_THE_DEVICE).split() == ["True", "True"]
