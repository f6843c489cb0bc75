"""Graphs and compiled steps on the CUDA engine."""

import threading

import numpy as np
import pytest
from support import models
from support.models import assert_same_bits, builder, rows, tiny_gpt, tiny_mlp, tokens

from graph import GraphError, Node, Parameter, ops, optim
from graph.engines.errors import BadIndexError

pytestmark = pytest.mark.usefixtures("gpu")
cupy = pytest.importorskip("cupy")


def trainer(g, compiled, **options):
    opt = optim.AdamW(g.parameters(), lr=1e-2, max_grad_norm=1.0)
    return opt, g.compile(opt, **options) if compiled else models.uncompiled_step(g, opt)


def lasting(g, opt):
    states = [g.rng, *opt.moments(), *[p.state for p in g.parameters()]]
    versions = np.array([p.version.cell.value for p in g.parameters()])
    return [versions, *[state.read() for state in states]]


def on_device(g, array):
    """As a CuPy array of the engine's."""
    tensor = g.engine.memory.persistent(array.shape, array.dtype)
    g.engine.memory.write(tensor, array)
    return tensor.buffer.array


def test_a_gpt_follows_the_native_loss_and_replays_with_the_same_bits():
    losses, states = [], []
    for engine, compiled in [("native", True), ("cuda", False), ("cuda", True)]:
        g = tiny_gpt(engine, dropout=0.1)
        opt, step = trainer(g, compiled)
        losses.append([])
        for turn in range(8):
            opt.lr = 1e-2 * (8 - turn) / 8
            losses[-1].append(step(**tokens(turn % 2)))
        states.append(lasting(g, opt))
    assert losses[0][-1] < losses[0][1] - 0.3
    np.testing.assert_allclose(losses[1], losses[0], rtol=1e-5)
    assert_same_bits(losses[2], losses[1])
    assert_same_bits(states[2], states[1])


def test_accumulation_and_a_memory_budget_keep_the_bits():
    results, budget = [], None
    for _ in range(2):
        g = tiny_gpt("cuda")
        opt, step = trainer(g, True, accumulate=2, memory_budget=budget)
        results.append([step(**tokens(turn, batch=8)) for turn in range(3)] + lasting(g, opt))
        budget = int(0.85 * step.plan.peak_bytes)
    assert step.plan.recomputed
    assert_same_bits(*results)


def test_parallel_nodes_give_the_same_bits():
    g = tiny_gpt("cuda")
    assert_same_bits(g.forward(**tokens(0), parallel=True), g.forward(**tokens(0)))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("name", "node"), [("x", "tokens.embedding"), ("y", "cross_entropy")])
def test_a_bad_index_names_its_node_and_changes_nothing(compiled, name, node):
    g, twin = tiny_gpt("cuda", dropout=0.1), tiny_gpt("cuda", dropout=0.1)
    (opt, step), (_, twin_step) = trainer(g, compiled), trainer(twin, compiled)
    step(**tokens(0)), twin_step(**tokens(0))
    before, bad = lasting(g, opt), tokens(1)
    bad[name][1, 2], bad[name][2, 0] = 19, -1
    with pytest.raises(BadIndexError, match=rf"^{node}#\d+: \w+ 19 is out of range.* below 19"):
        step(**bad)
    assert_same_bits(lasting(g, opt), before)
    assert g.arena.stats().pinned_bytes == 0
    assert_same_bits(step(**tokens(1)), twin_step(**tokens(1)))


def test_a_bad_index_adds_no_gradient():
    g = tiny_mlp(engine="cuda")
    with pytest.raises(BadIndexError, match=r"^cross_entropy#\d+: target 3"):
        g.compile(backward=True)(x=rows(0)["x"], y=np.full(4, 3))
    assert all(p.grad is None for p in g.parameters())


class Echo(Node):
    """It computes nothing, so it runs on real CuPy arrays under the emulator too."""

    error = None

    def forward(self, x):
        self.seen = type(x)
        if self.error:
            raise self.error
        return x

    def backward(self, grad, x):
        return grad

    def infer(self, x):
        return x.shape, x.dtype


@pytest.mark.parametrize("compiled", [False, True])
def test_custom_nodes_get_cupy_arrays(compiled):
    node = Echo()
    graphs = tiny_mlp(lambda: node, "cuda"), tiny_mlp(engine="cuda")
    steps = [trainer(g, compiled)[1] for g in graphs]
    assert_same_bits(*[[step(**rows(turn)) for turn in range(3)] for step in steps])
    assert node.seen is cupy.ndarray


@pytest.mark.parametrize("compiled", [False, True])
def test_a_pass_that_fails_after_a_bad_index_leaves_no_fault_behind(compiled):
    b, node = builder("cuda"), Echo()
    g = b.build(b.add(node, ops.embedding(b.input("ids"), Parameter(np.eye(2)))))
    run = g.compile() if compiled else g.forward
    for node.error, raised in [
        (KeyError(), BadIndexError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ]:
        with pytest.raises(raised):
            run(np.array([2]))
        node.error = None
        assert run(np.array([1])).tolist() == [[0, 1]]


def test_graphs_that_share_an_engine_do_not_share_faults():
    b = builder("cuda")
    out = ops.embedding(b.input("ids"), Parameter(np.eye(2)))
    good, bad, failures = b.build(out), b.build(out).compile(), []

    def fail():
        for _ in range(100):
            with pytest.raises(BadIndexError, match="2 is out of range"):
                bad(np.array([2]))
            failures.append(1)

    thread = threading.Thread(target=fail)
    thread.start()
    results = [good.forward(np.array([1])).tolist() for _ in range(100)]
    thread.join()
    assert results == [[[0, 1]]] * 100 and len(failures) == 100


@pytest.mark.parametrize("compiled", [False, True])
def test_cupy_inputs_in_any_layout_give_numpy_outputs(compiled):
    b, x = builder("cuda"), np.arange(24.0).reshape(4, 6)
    g = b.build((b.input("x", "float32") * 2)[::-1])
    run = g.compile() if compiled else g.forward
    for dtype in ("float32", "float32", "float64", "int64", "bool"):
        given = on_device(g, x.astype(dtype)).T[::-2]
        assert_same_bits(run(given), (x.astype(dtype).T[::-2] * 2)[::-1].astype("float32"))


def test_parameters_move_at_build_and_back_for_another_engine():
    w, x = Parameter(np.arange(6.0).reshape(2, 3)), np.ones((1, 2))
    graphs = [b.build(b.input("x") @ w) for b in (builder("native"), builder("cuda"))]
    assert isinstance(w.data, cupy.ndarray)
    steps = [g.compile() for g in graphs]
    for turn in range(4):
        w.data = np.full((2, 3), turn)
        assert steps[turn % 2](x).tolist() == [[2 * turn] * 3]
    w.data = on_device(graphs[1], np.ones((3, 2), "float32")).T
    assert steps[1](x).tolist() == [[2] * 3]
    graphs[1].forward(x)
    graphs[1].backward(np.ones((1, 3)))
    assert isinstance(w.grad, cupy.ndarray) and w.grad_state.read().tolist() == [[1] * 3] * 2


def test_a_profile_times_every_launch_and_changes_nothing():
    g = tiny_mlp(engine="cuda")
    opt, step = trainer(g, True)
    step(**rows(0))
    before, profile = lasting(g, opt), step.profile(**rows(0), repeat=2)
    assert len(profile.rows) == len(step.plan.trace.instructions) and profile.seconds > 0
    assert_same_bits(lasting(g, opt), before)


def test_subnormal_numbers_are_kept():
    b = builder("cuda")
    assert b.build(b.input("x") * 0.5).forward(np.float32([2.0**-140])) == 2.0**-141


def test_a_host_arena_is_refused():
    with pytest.raises(GraphError, match="needs an Arena"):
        models.Builder(models.Arena(), "cuda")
