"""Builder(check=True) and Graph.report."""

import json
import weakref
from collections import deque
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from arena import Arena
from graph import Builder, GraphError, Node, Parameter, checkpoint, ops

X = np.arange(1, 5, dtype="float32")


class Cube(Node):
    """`keep(node, square, x)` does what a test wants with the step block."""

    def __init__(self, keep=None, saves=False):
        self.keep, self.saves = keep, saves

    def infer(self, x):
        return x

    def forward(self, x):
        square = np.multiply(x, x, out=self.empty(x.shape, x.dtype))
        if self.saves:
            self.save_for_backward(square)
        if self.keep:
            self.keep(self, square, x)
        return square * x

    def backward(self, grad, x):
        return (3 * self.saved[0] * grad,)


class Calls(Node):
    def __init__(self, forward=lambda node, x: x, backward=lambda node, grad: grad):
        self.functions = forward, backward

    def infer(self, x):
        return x

    def forward(self, x):
        return self.functions[0](self, x)

    def backward(self, grad, x):
        return (self.functions[1](self, grad),)


@dataclass(slots=True)
class Box:
    content: object


def build(node, arena=None, wrap=lambda f, x: f(x), engine="native"):
    b = Builder(arena, engine, check=True)
    w = Parameter(np.ones(4, "float32"), name="w")
    return b.build(ops.sum(wrap(partial(b.add, node), b.input("x") * w))), w


@pytest.fixture(params=["eager", "compiled"])
def train(request):
    def run(g):
        if request.param == "compiled":
            return g.compile(backward=True)(X)
        loss = g.forward(X)
        g.backward()
        return loss

    return run


def in_field(wrap):
    return lambda node, square, x: setattr(node, "kept", wrap(square))


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda s: s, "self.kept"),
        (lambda s: s[1:].T, "self.kept"),
        (lambda s: [1, (s,)], "self.kept[1][0]"),
        (lambda s: {"a": deque([s])}, "self.kept['a'][0]"),
        (lambda s: lambda: s, "self.kept (its closure's s)"),
        (lambda s: lambda t=s: t, "self.kept.__defaults__[0]"),
        (lambda s: partial(np.add, s), "self.kept.args[0]"),
        (lambda s: s.sum, "self.kept.__self__"),
        (Box, "self.kept.content"),
    ],
)
def test_a_kept_block_is_named_on_the_first_step(train, wrap, path):
    g, _ = build(Cube(in_field(wrap)))
    with pytest.raises(GraphError) as caught:
        train(g)
    text = str(caught.value)
    assert text.startswith(f"Cube#1: {path} keeps a step block (64 B allocated by Cube#1 at ")
    assert "test_checker.py:" in text and "save_for_backward" in text
    g.arena.assert_unpinned()


def test_a_variable_that_the_class_closes_over_is_searched():
    stash = []

    class Sly(Node):
        def forward(self, x):
            stash.append(self.empty(4))
            return x

    with pytest.raises(GraphError, match=r"Sly.forward \(its closure's stash\)\[0\]"):
        build(Sly())[0].forward(X)


def test_a_global_counts_only_if_the_node_reads_it(monkeypatch):
    class Reads(Node):
        def forward(self, x):
            return x * X

    class HasAFieldOfThatName(Node):
        X = 2

        def forward(self, x):
            return x * self.X

    a = Arena()
    monkeypatch.setitem(globals(), "X", a.array(X))
    assert build(HasAFieldOfThatName(), a)[0].forward(X) == 20
    with pytest.raises(GraphError, match="the global X keeps a step block"):
        build(Reads(), a)[0].forward(X)


def test_nodes_that_run_in_parallel_are_checked():
    b = Builder(check=True)
    x = b.input("x", requires_grad=True)
    nodes = [Cube(in_field(list), saves=True), Cube(in_field(Box), saves=True)]
    g = b.build(ops.sum(b.add(nodes[0], x) + b.add(nodes[1], x)))
    assert g.forward(X, parallel=True) == 200
    nodes[1].saves = False
    with pytest.raises(GraphError, match=r"Cube#1: self\.kept\.content keeps"):
        g.forward(X, parallel=True)


def test_a_kept_input_is_safe_only_if_the_graph_pins_it(train):
    node = Cube(lambda node, square, x: setattr(node, "x", x), saves=True)
    train(build(node)[0])
    node.needs_inputs = False
    with pytest.raises(GraphError, match=r"self\.x keeps a step block"):
        train(build(node)[0])


@pytest.mark.parametrize("wrap", [lambda f, x: f(x), checkpoint])
@pytest.mark.parametrize("engine", ["native", "numpy"])
def test_sound_nodes_pass_step_after_step(train, wrap, engine):
    a = Arena()
    exempt = a.zeros(4)
    a.mark_step_boundary()
    pinned = a.zeros(4)
    a.pin(pinned)
    with a.use():
        adopted = np.ones(4)
    history = []
    node = Cube(lambda node, square, x: history.append((square, square.copy())), saves=True)
    g, w = build(node, a, wrap, engine)
    node.others = [exempt, pinned, adopted, g, w, node, a, np, history, weakref.proxy(Cube())]
    for _ in range(3):
        assert train(g) == 100
        a.reset()
    np.testing.assert_array_equal(w.grad, 9 * X**3)
    w.requires_grad = False
    assert g.forward(X) == 100 and a.stats().pinned_bytes == 64


def test_a_block_that_died_before_forward_is_named_with_its_killer(train):
    a = Arena(trace=True)
    node = Calls(lambda node, x: x * node.table)
    node.table = a.array(X, label="table")
    a.reset()
    pattern = r"self\.table is a dead block \(64 B allocated by table at .*test_checker.py:\d+\): a"
    with pytest.raises(GraphError, match=pattern + " reset killed it"):
        train(build(node, a)[0])


@pytest.mark.parametrize("killer", ["a call to free", "a reset"])
def test_a_block_that_dies_between_the_passes_is_named(killer):
    a = Arena()
    node = Calls(backward=lambda node, grad: grad * node.mask)
    g, _ = build(node, a)
    node.mask = a.array(X, label="mask")
    with a.pinned(node.mask):
        g.forward(X)
    a.free(node.mask) if killer == "a call to free" else a.reset()
    pattern = rf"backward of Calls#1: self\.mask .* by mask .*: {killer} killed it"
    with pytest.raises(GraphError, match=pattern):
        g.backward()


@pytest.mark.parametrize("killer", ["the graph freed it", "a reset killed it"])
def test_a_read_of_the_last_steps_save_meets_poison(train, killer):
    def smooth(node, x):
        mean = np.add(x, getattr(node, "mean", 0), out=node.empty(4))
        node.mean = mean
        node.save_for_backward(mean)
        return mean

    g, _ = build(Calls(smooth))
    train(g)
    if "reset" in killer:
        g.arena.reset(retain=True)
    pattern = rf"^Calls#1: its output holds poison in 4 of 4 .* self\.mean .*Calls#1 .*: {killer}"
    with pytest.raises(GraphError, match=pattern):
        train(g)


@pytest.mark.parametrize("made", ["float32", "float64", "float16"])
@pytest.mark.parametrize("returned", ["float32", "float64"])
def test_poison_is_known_after_arithmetic_and_casts(made, returned):
    node = Calls(lambda node, x: (-node.empty(4, made)).astype(returned) * 2 + 1)
    with pytest.raises(GraphError, match=r"Calls#1: its output holds poison .* uninitialised"):
        build(node)[0].forward(X)


def test_an_ordinary_nan_is_not_called_poison(train):
    node = Calls(lambda node, x: np.where(x == 3, np.nan, x))
    with pytest.raises(GraphError, match=r"NaN in 1 of 4 elements, first at \[2\].* ordinary"):
        train(build(node)[0])


def test_the_first_built_in_op_to_give_a_nan_is_named():
    b = Builder(check=True)
    x = b.input("x", requires_grad=True)
    root = ops.sqrt(x - 2)
    g = b.build(ops.sum(root * 0))
    for graph in (g, g.select(root)):
        with pytest.raises(GraphError, match=r"^sqrt#1: its output holds NaN in 1 of 4"):
            graph.forward(X)
    with pytest.raises(GraphError, match=r"^subtract#0: .* came in with input 'x'"):
        g.forward(X * np.nan)
    g.forward(X + 1)
    with pytest.raises(GraphError, match=r"^the backward of sqrt#1: the gradient for subtract#0"):
        g.backward()
    g.forward(X + 2)
    with pytest.raises(GraphError, match="the gradient given to backward holds NaN"):
        g.backward(np.nan)
    g.arena.assert_unpinned()


@pytest.mark.parametrize("make", [lambda node: node.empty(4), lambda node: X.copy()])
def test_a_save_that_another_node_changes_is_caught(train, make):
    def save(node, x):
        node.mine = make(node)
        node.save_for_backward(7, node.mine)
        node.mine[:] = x
        return x

    first = Calls(save)
    second = Calls(lambda node, x: np.negative(x, out=first.mine))
    b = Builder(check=True)
    w = Parameter(X)
    g = b.build(ops.sum(b.add(second, b.add(first, b.input("x") * w))))
    with pytest.raises(GraphError, match=r"backward of Calls#1: saved array 1 .* was changed"):
        train(g)
    assert w.grad is None or not w.grad.any()


def test_a_parameter_that_is_written_in_place_before_backward_is_caught():
    b = Builder(check=True)
    w = Parameter(X)
    g = b.build(ops.sum(b.input("x", requires_grad=True) * w))
    memory = w.data
    g.forward(X)
    memory[0] = 9
    with pytest.raises(GraphError, match=r"backward of multiply#0: .* was changed"):
        g.backward()


def test_the_checker_changes_no_bits():
    def gradients(check):
        rng = np.random.default_rng(0)
        b = Builder(check=check)
        table = Parameter(rng.standard_normal((5, 4), "float32"))
        ids = b.input("ids")
        hidden = checkpoint(lambda h: ops.dropout(ops.gelu(h), 0.5), ops.embedding(ids, table))
        hidden = b.add(Cube(saves=True), hidden[:, :2]) * hidden[:, 2:]
        g = b.build(ops.cross_entropy(hidden @ table[:2], ids))
        loss = g.forward(np.array([0, 3, 3, 1]))
        g.backward()
        assert g.arena.poison == check
        return loss.tobytes(), table.grad.tobytes()

    assert gradients(True) == gradients(False)


def test_a_graph_reports_each_saved_block_once():
    b = Builder()
    x = b.input("x", requires_grad=True)
    outside = Calls(lambda node, x: node.save_for_backward(np.ones(100)[:3]) or x)
    g = b.build(ops.sum(b.add(outside, b.add(Cube(saves=True), x)) * x))
    assert "Nothing is saved" in str(g.report())
    g.forward(np.ones(256, "float32"))

    report = g.report()
    rows = {s.node: (s.nbytes, s.shared_bytes, s.outside_bytes) for s in report.nodes}
    assert rows == {
        "Cube#0": (2048, 0, 0),
        "Calls#1": (1024, 0, 800),
        "multiply#2": (1024, 1024, 0),
    }
    assert report.saved_bytes == g.arena.stats().pinned_bytes
    assert json.loads(json.dumps(report.to_dict()))["by_name"]["Cube"] == 2048
    assert "4.0 KiB saved by 3 nodes" in str(report) and "<table>" in report._repr_html_()
    assert {holder.node for holder in g.arena.report().holders} <= set(rows)
    g.backward()
    assert g.report().nodes == []


def forward_in_bfloat16(function, calls=1):
    b = Builder(check=True)
    g = b.build(b.add(Calls(function), b.input("x", "bfloat16")))
    return [g.forward(X[:3]) for _ in range(calls)]


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda node, x: -node.empty(3, x.dtype), "poison in 3 of 3 .* It read uninitialised"),
        (lambda node, x: node.empty(3, x.dtype) * X[:3], "poison in 3 of 3 .* It read uninit"),
        (lambda node, x: node.empty(3, x.dtype) * x, "NaN in 3 of 3 .* either an ordinary NaN or"),
    ],
)
def test_poison_in_bfloat16_is_known_until_it_is_rounded(function, pattern):
    with np.errstate(invalid="ignore"), pytest.raises(GraphError, match=pattern):
        forward_in_bfloat16(function)


def test_a_read_of_the_last_steps_save_in_bfloat16_names_the_field():
    def smooth(node, x):
        node.mean = np.add(x, getattr(node, "mean", 0), out=node.empty(3, x.dtype))
        node.save_for_backward(node.mean)
        return node.mean

    with pytest.raises(GraphError, match=r"NaN in 3 of 3 .* self\.mean is a dead block"):
        forward_in_bfloat16(smooth, 2)
