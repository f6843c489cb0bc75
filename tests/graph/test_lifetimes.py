"""What is pinned, when it is released, and what a reset can and cannot touch."""

import gc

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
from wolf_hazard import KeepsInAField, Standardise, variance_after_a_reset

from graph import GraphError, Node, Parameter, ops, optim

both_ways = pytest.mark.parametrize("compiled", [False, True])


def forward_of(g, compiled):
    return g.compile() if compiled else g.forward


def gradient_step(g, compiled):
    if compiled:
        return g.compile(backward=True)
    return lambda **inputs: (g.forward(**inputs), g.backward())[0]


def test_a_saved_variance_survives_a_reset_and_one_in_a_field_does_not():
    assert variance_after_a_reset(Standardise()) == 2.5
    assert np.isnan(variance_after_a_reset(KeepsInAField()))


def test_a_block_in_a_field_works_without_a_reset_and_dies_with_its_backward():
    b, node = builder(), KeepsInAField()
    g = b.build(b.add(node, b.input("x", requires_grad=True)))
    g.forward(np.array([1.0, 2, 4, 5]))
    g.backward(np.ones(4))
    assert node.variance_read == 2.5
    assert not b.arena.block_of(node.variance).alive


def test_the_caller_may_refill_its_input_after_forward():
    b, w = builder(), Parameter(np.ones((3, 2), "float32"))
    g = b.build(ops.sum(b.input("x") @ w))
    x = np.full((1, 3), 2, "float32")
    g.forward(x=x)
    x[:] = 100
    g.backward()
    assert (w.grad == 2).all()


@pytest.mark.parametrize("how", ["optimizer", "compiled", "assignment"])
def test_an_update_between_the_passes_names_the_parameter(how):
    g = tiny_mlp()
    opt = optim.SGD(g.parameters(), lr=0.1)
    step = g.compile(opt)
    step(**rows(0))
    gradient_step(g, False)(**rows(0))
    g.forward(**rows(0))
    if how == "assignment":
        g.parameters()[0].data += 1
    else:
        opt.step() if how == "optimizer" else step(**rows(0))
    with pytest.raises(GraphError, match=r"first\.weight"):
        g.backward()
    assert_clean(g.arena)


@both_ways
def test_a_head_that_the_loss_does_not_use_saves_nothing(compiled):
    b, used, unused = builder(), Parameter(np.ones(3)), Parameter(np.ones(3))
    x, node = b.input("x"), Cube()
    g = b.build(ops.sum(x * used), b.add(node, ops.exp(x * unused)))
    g.forward(x=np.ones(3))
    assert g.saved_for_backward(node) == ()
    g.release_saved()
    gradient_step(g, compiled)(x=np.ones(3))
    assert unused.grad is None
    assert used.grad.tolist() == [1, 1, 1]
    assert_clean(g.arena)


def test_dropping_a_graph_unpins_without_the_collector():
    gc.disable()
    try:
        node = Cube()  # it outlives the graph, and holds its saver
        g = tiny_mlp(lambda: node)
        arena = g.arena
        g.forward(**rows(0))
        assert arena.stats().pinned_bytes > 0
        del g
        assert_clean(arena)
        assert arena.stats().live_bytes == 0
    finally:
        gc.enable()


def test_each_set_is_unpinned_as_soon_as_its_backward_returns():
    b, pinned = builder(), []

    class Probe(Cube):
        def backward(self, grad, x):
            pinned.append(b.arena.stats().pinned_bytes)
            return super().backward(grad, x)

    g = b.build(b.add(Probe(), b.add(Probe(), b.add(Probe(), b.input("x", requires_grad=True)))))
    g.forward(np.ones(128))
    g.backward(np.ones(128))
    assert pinned == [6 * 1024, 4 * 1024, 2 * 1024]


@both_ways
def test_a_backward_that_raises_leaves_no_pin_and_no_gradient(compiled):
    class Fails(Cube):
        armed = True

        def backward(self, grad, x):
            if Fails.armed:
                raise KeyError("mine")
            return super().backward(grad, x)

    g, reference = tiny_mlp(Fails), tiny_mlp(Cube)
    step = gradient_step(g, compiled)
    with pytest.raises(KeyError, match="mine") as caught:
        step(**rows(0))
    assert "Fails" in caught.value.__notes__[0]
    assert_clean(g.arena)
    assert grads(g) == [None] * 4
    Fails.armed = False
    step(**rows(0))
    gradient_step(reference, False)(**rows(0))
    assert_same_bits(grads(g), grads(reference))


@both_ways
def test_outputs_belong_to_the_caller(compiled):
    b = builder()
    f = forward_of(b.build(b.input("x") + 1), compiled)
    inner = f(np.ones(4, "float32"))
    outer = f(inner)
    b.arena.reset(retain=True)
    assert (inner.tolist(), outer.tolist()) == ([2] * 4, [3] * 4)
    assert not b.arena.owns(inner)


@both_ways
def test_a_gradient_that_was_read_is_never_reused(compiled):
    g = tiny_mlp()
    step, p = gradient_step(g, compiled), g.parameters()[0]
    step(**rows(0))
    held, copy = p.grad, p.grad.copy()
    p.grad = None
    step(**rows(1))
    assert_same_bits(held, copy)


@both_ways
def test_views_and_pass_through_nodes_keep_their_input_alive(compiled):
    class Same(Node):
        def forward(self, x):
            return x

        def infer(self, x):
            return x

    b = builder()
    x = b.input("x")
    view, same = (x * 2).reshape(2, 2), b.add(Same(), x * 3)
    outputs = forward_of(b.build(view, same, ops.exp(x) * 0 + view.reshape(4)), compiled)(
        np.ones(4)
    )
    assert [output.ravel().tolist() for output in outputs] == [[2] * 4, [3] * 4, [2] * 4]


@both_ways
def test_gradients_add_up_across_resets(compiled):
    g, singles = tiny_mlp(Cube), []
    step = gradient_step(g, compiled)
    for seed in range(4):
        step(**rows(seed, batch=1))
        g.arena.reset(retain=True)
        single = tiny_mlp(Cube)
        gradient_step(single, False)(**rows(seed, batch=1))
        singles.append(grads(single))
    assert_same_bits(grads(g), [a + b + c + d for a, b, c, d in zip(*singles)])


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_reset_between_the_passes_changes_no_bit(engine, checkpoint):
    results = []
    for reset in (False, True):
        g = tiny_gpt(engine, dropout=0.2, checkpoint=checkpoint)
        loss = g.forward(**tokens(0))
        if reset:
            g.arena.reset(retain=True)
            g.arena.zeros(1 << 16)
        g.backward()
        assert_clean(g.arena)
        results.append([loss, *grads(g)])
    assert_same_bits(*results)


def test_a_replay_is_untouched_by_a_reset_and_by_new_blocks():
    g = tiny_gpt()
    step = g.compile()
    before = step(**tokens(0))
    g.arena.reset()
    filler = g.arena.empty(1 << 16)
    filler[:] = 7
    assert_same_bits(step(**tokens(0)), before)
    assert (filler == 7).all()


@pytest.mark.parametrize("loop", ["forward", "forward, reset", "step", "forward, reset, backward"])
def test_the_high_water_levels_off(loop):
    g, batch, marks = tiny_mlp(Cube), rows(0), []
    for _ in range(2000):
        g.forward(**batch)
        if "reset" in loop:
            g.arena.reset()
        if loop == "step" or "backward" in loop:
            g.backward()
        marks.append(g.arena.stats().high_water)
    assert marks[-1] == marks[200] <= 4 * marks[0]


def test_nothing_is_live_after_backward():
    g = tiny_gpt(dropout=0.1)
    gradient_step(g, False)(**tokens(0))
    assert g.arena.stats().live_bytes == 0


def test_a_chain_that_needs_no_gradient_frees_as_it_goes():
    b = builder()
    x = b.input("x")
    for _ in range(50):
        x = ops.tanh(x)
    b.build(x).forward(np.ones(1024))
    assert b.arena.stats().pinned_high_water == 0
    assert b.arena.stats().high_water <= 3 * 8192


@both_ways
def test_a_reset_inside_a_pass_is_an_error(compiled):
    class Resets(Cube):
        def forward(self, x):
            result = super().forward(x)
            g.arena.reset()
            return result

    g = tiny_mlp(Resets)
    with pytest.raises(GraphError, match="reset inside a pass"):
        gradient_step(g, compiled)(**rows(0))
    assert_clean(g.arena)
    assert grads(g) == [None] * 4


def test_a_node_may_not_free_its_input():
    class Frees(Cube):
        def forward(self, x):
            g.arena.free(x)
            return x * 2

    g = tiny_mlp(Frees)
    with pytest.raises(GraphError, match=r"Frees#\d+: it freed an array"):
        g.forward(**rows(0))
    assert_clean(g.arena)


def test_a_caller_can_drive_a_node_itself():
    g, node = tiny_mlp(), Cube()
    kept = g.arena.array(np.arange(4.0))
    g.save_for_backward(node, kept)
    g.arena.reset(retain=True)
    assert g.saved_for_backward(node)[0].tolist() == node.saved[0].tolist() == [0, 1, 2, 3]
    g.release_saved()
    assert g.saved_for_backward(node) == ()
    assert_clean(g.arena)
