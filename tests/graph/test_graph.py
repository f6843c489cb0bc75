"""Building and running graphs."""

import threading

import numpy as np
import pytest
from support.models import (
    Cube,
    assert_clean,
    assert_same_bits,
    builder,
    grads,
    rows,
    tiny_gpt,
    tiny_mlp,
    tokens,
)

import graph
from graph import GraphError, Node, Parameter, nn, ops


def test_several_outputs_and_fan_out():
    b = builder()
    x = b.input("x", requires_grad=True)
    square = x * x
    g = b.build(ops.sum(square + square * x), square)
    total, squares = g.forward(np.array([1.0, 2.0]))
    assert (total, squares.tolist()) == (14, [1, 4])
    assert g.backward()["x"].tolist() == [5, 16]


def test_one_graph_takes_any_shapes():
    b = builder()
    x = b.input("x")
    n, half = x.shape[0], x.shape[-1] // 2
    g = b.build(x[:, half:].reshape(n * half) / n + ops.arange(n * half), n - 1)
    for shape in [(2, 4), (3, 2), (1, 0)]:
        data = np.arange(np.prod(shape), dtype="float32").reshape(shape)
        want = data[:, shape[1] // 2 :].ravel() / shape[0] + np.arange(data.size // 2, dtype="f4")
        for run in (g.forward, g.compile()):
            assert_same_bits(run(data), [want, np.array(shape[0] - 1)])


@pytest.mark.parametrize(
    "index",
    [
        np.s_[::-1],
        np.s_[1],
        np.s_[..., None, 3:0:-2],
        np.s_[-1, 2],
        np.s_[9:],
        np.s_[None, :, -9::3],
    ],
)
def test_slices_follow_numpy(index):
    data = np.arange(15.0).reshape(3, 5)
    b = builder()
    g = b.build(b.input("x", requires_grad=True)[index])
    assert_same_bits(g.forward(data), np.array(data[index]))
    want = np.zeros_like(data)
    want[index] = data[index]
    assert_same_bits(g.backward(data[index])["x"], want)


@pytest.mark.parametrize(
    ("cuts", "want"),
    [
        ([(0, 2), (2, 4)], [1, 1, 1, 1]),
        ([(0, 2), (0, 2)], [2, 2, 0, 0]),
        ([(0, 3), (2, 4)], [1, 1, 2, 1]),
    ],
)
def test_gradients_of_several_slices_add_up(cuts, want):
    b = builder()
    x = b.input("x", requires_grad=True)
    g = b.build(sum(ops.sum(x[start:stop]) for start, stop in cuts))
    g.forward(np.ones(4))
    assert g.backward()["x"].tolist() == want


def test_numbers_integers_and_lists_never_widen_a_float():
    b = builder()
    x = b.input("x")
    g = b.build(
        x * 0.1, x + np.arange(2), x * (x > 0), x / np.sqrt(2), x * [0.5, 2.0], x + np.ones(2)
    )
    dtypes = [output.dtype for output in g.forward(np.ones(2, "float32"))]
    assert dtypes == ["float32"] * 5 + ["float64"]


def test_a_gradient_has_its_own_parameters_dtype():
    narrow, wide = Parameter(np.ones((2, 2), "float32")), Parameter(np.full((2, 2), 2.0))
    g = builder().build(ops.sum(narrow @ wide) + ops.sum(narrow[0] * wide[0]))
    assert g.forward().dtype == "float64"
    g.backward()
    assert_same_bits(narrow.grad, np.array([[6, 6], [4, 4]], "float32"))
    assert_same_bits(wide.grad, np.array([[3.0, 3], [2, 2]]))


def test_parameters_are_copies_shared_between_graphs_and_plans():
    source = np.ones(2, "float32")
    w, frozen = Parameter(source), Parameter(source, requires_grad=False)
    source[:] = 5
    first, second = builder().build(w * w + frozen), builder().build(w * 2).compile()
    assert first.parameters() == [w]
    assert frozen not in first.parameters()
    assert (first.forward().tolist(), second().tolist()) == ([2, 2], [2, 2])
    memory, w.data = w.data, [3, 4]
    assert w.data is memory
    assert (first.forward().tolist(), second().tolist()) == ([10, 17], [6, 8])


def test_select_needs_only_its_own_inputs():
    b = builder()
    x, y = b.input("x"), b.input("y")
    logits = nn.Linear(5, 3)(x)
    g = b.build(ops.cross_entropy(logits, y), logits)
    assert_same_bits(g.select(logits).forward(rows(0)["x"]), g.forward(**rows(0))[1])


def test_training_switches_dropout_and_a_seed_fixes_its_masks():
    def masks(seed):
        b = builder(seed=seed)
        g = b.build(ops.dropout(b.input("x"), 0.5))
        drawn = [g.forward(np.ones(64)).tolist() for _ in range(2)]
        g.training = False
        assert (g.forward(np.ones(64)) == 1).all()
        return drawn

    assert masks(0) == masks(0) != masks(1)
    assert masks(0)[0] != masks(0)[1]


def test_a_node_works_outside_a_graph():
    node, x = Cube(), np.array([2.0])
    for _ in range(2):
        assert (node.forward(x), node.backward(np.ones(1), x)) == (8, (12,))


def test_a_node_that_needs_no_inputs_pins_none():
    class Double(Node):
        needs_inputs = False

        def forward(self, x):
            return 2 * x

        def backward(self, grad, x):
            assert x is None
            return 2 * grad

    b = builder()
    g = b.build(b.add(Double(), b.input("x", requires_grad=True)))
    g.forward(np.ones(3))
    assert b.arena.stats().pinned_high_water == 0
    assert g.backward(np.ones(3))["x"].tolist() == [2, 2, 2]


def test_parallel_nodes_really_overlap_and_keep_their_own_saves():
    meeting = threading.Barrier(4, timeout=20)

    class Meets(Cube):
        def forward(self, x):
            meeting.wait()
            return super().forward(x)

    b, nodes = builder(), [Meets() for _ in range(4)]
    x = b.input("x", requires_grad=True)
    g = b.build(sum(b.add(node, x + i) for i, node in enumerate(nodes)))
    assert g.forward(np.ones(1), parallel=True) == 100
    assert [g.saved_for_backward(node)[0] for node in nodes] == [1, 4, 9, 16]
    assert g.backward()["x"] == 90
    assert_clean(g.arena)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_parallel_gives_the_same_bits(checkpoint):
    results = []
    for parallel in (False, True):
        g = tiny_gpt(dropout=0.1, checkpoint=checkpoint)
        loss = g.forward(**tokens(0), parallel=parallel)
        g.arena.reset(retain=True)
        g.backward()
        results.append([loss, *grads(g)])
    assert_same_bits(*results)


def test_a_second_caller_is_refused_and_the_first_goes_on():
    errors = []

    class CallsBack(Cube):
        def forward(self, x):
            for call in (lambda: g.forward(**rows(0)), g.backward, g.release_saved):
                with pytest.raises(GraphError, match="one caller") as caught:
                    call()
                errors.append(caught.value)
            return super().forward(x)

    g, reference = tiny_mlp(CallsBack), tiny_mlp(Cube)
    for each in (g, reference):
        each.forward(**rows(0))
        each.backward()
    assert len(errors) == 3
    assert_same_bits(grads(g), grads(reference))


def test_provenance_tells_what_ran():
    for engine in ("numpy", "native"):
        tiny_mlp(engine=engine).forward(**rows(0))
        assert graph.provenance()["engine"] == engine
    assert graph.provenance()["threads"] == graph.get_num_threads()
