"""`update_slice` with `updates=`: a cache that is written in place, and restored on failure."""

import itertools

import numpy as np
import pytest
from support.models import Cube, assert_clean, assert_same_bits, builder, weights
from support.ways import WAYS, builder_for, forward_of, step_of

from arena import Arena, ArenaExhausted
from graph import Builder, GraphError, Node, Parameter, checkpoint, nn, ops, optim
from graph.engines.native import NativeEngine

every_way = pytest.mark.parametrize("way", WAYS)
SLOTS, WIDTH = 64, 8


def rows(seed, count=1):
    return np.random.default_rng(seed).normal(size=(2, count, WIDTH))


class Decoder:
    """Attends to all that it has been given. Ids from 3 fail, after the cache has been written."""

    def __init__(self, b, wrap=lambda fn: fn(), then=lambda y: y):
        self.w, self.cache = Parameter(rows(0, WIDTH)[0]), nn.Buffer(rows(1, SLOTS))
        self.length, x = nn.Buffer(0), b.input("x")
        new = wrap(lambda: ops.update_slice(self.cache, x @ self.w, self.length, 1))
        visible = ops.arange(SLOTS) <= self.length + ops.arange(x.shape[1])[:, None]
        y = then(ops.attention(x, new, new, 2, mask=visible))
        y = y * ops.embedding(b.input("id"), np.ones((3, 1)))
        updates = {self.cache: new, self.length: self.length + x.shape[1]}
        self.g = b.build((y * y).sum(), y, updates=updates)


@every_way
def test_attention_reads_the_rows_of_its_own_pass(way):
    decoder, x = Decoder(builder_for(way)), rows(2, 7)
    forward, untouched = forward_of(decoder.g, way), decoder.cache.data[:, 7:].copy()
    parts = [forward(part, 0)[1] for part in np.split(x, [3, 4, 5, 6], 1)]
    b = builder_for(way)
    keys = b.input("x") @ decoder.w
    whole = b.build(ops.attention(x, keys, keys, 2, causal=True), keys).forward(x)
    np.testing.assert_allclose(np.concatenate(parts, 1), whole[0], 1e-12)
    np.testing.assert_allclose(decoder.cache.data[:, :7], whole[1], 1e-12)
    assert_same_bits(decoder.cache.data[:, 7:], untouched)


@pytest.mark.parametrize("way", ["walked", "replayed", "compiled"])
def test_no_launch_copies_the_cache(way):
    written = []

    class Watching(NativeEngine):
        def launch(self, kernel, outs, ins, params):
            note(kernel, outs, ins)
            super().launch(kernel, outs, ins, params)

    def note(kernel, outs, ins):
        written.extend(t.nbytes for t in (ins[1:] if kernel == "scatter" else outs) if t)

    decoder = Decoder(builder(Watching))
    forward = forward_of(decoder.g, way)
    for seed in range(3):
        forward(rows(seed), 0)
    for it in forward.plan.trace.instructions if way == "compiled" else ():
        note(it.kernel, it.outs, it.ins)
    assert max(written) == SLOTS * 8 < decoder.cache.data.nbytes / 8  # the mask's positions


@every_way
@pytest.mark.parametrize("wrap", [lambda fn: fn(), checkpoint], ids=["plain", "checkpoint"])
def test_gradients_are_those_of_a_copy(way, wrap):
    ours, copying = Decoder(builder_for(way), wrap), Decoder(builder_for(way))
    step = step_of(ours.g, optim.SGD([ours.w], 0.01), way)
    g = copying.g.select(*copying.g.outputs)
    reference = step_of(g, optim.SGD([copying.w], 0.01), "walked")
    for seed in range(3):
        copying.cache.data, copying.length.data = ours.cache.data, ours.length.data
        assert_same_bits(step(rows(seed, 2), 0), reference(rows(seed, 2), 0))
        assert_same_bits(ours.w.data, copying.w.data)
    assert ours.length.data == 6


@every_way
def test_a_failed_pass_leaves_the_cache_as_it_was(way):
    decoder = Decoder(builder_for(way))
    forward = forward_of(decoder.g, way)
    for seed, count in enumerate([3, 3, 3, 1, 1, 4, 3]):
        before = weights(decoder.g)
        with pytest.raises(GraphError, match="id 3 is out of range"):
            forward(rows(seed, count), 3)
        assert_same_bits(weights(decoder.g), before)
        assert_clean(decoder.g.arena)
        forward(rows(seed, count), 0)
        after = weights(decoder.g)
        with pytest.raises(GraphError, match="is missing"):  # it has nothing to undo
            forward()
        assert_same_bits(weights(decoder.g), after)


@every_way
@pytest.mark.parametrize("start", [-1, -SLOTS, SLOTS - 1, SLOTS, 2**63 - 1, -(2**63)])
def test_a_start_out_of_range_is_refused(way, start):
    decoder = Decoder(builder_for(way))
    forward = forward_of(decoder.g, way)
    for decoder.length.data in 0, SLOTS - 2:
        forward(rows(0, 2), 0)
    decoder.length.data = start
    before = weights(decoder.g)
    cause = f"update_slice#\\d+: index {start} is out of range: .* below {SLOTS - 1}\n"
    with pytest.raises(GraphError, match=cause):
        forward(rows(1, 2), 0)
    assert_same_bits(weights(decoder.g), before)


def test_a_compiled_step_that_fails_in_backward_is_undone():
    class Failing(Cube):
        def backward(self, grad, x):
            raise KeyboardInterrupt

    b = builder()
    decoder = Decoder(b, then=lambda y: b.add(Failing(), y))
    before = weights(decoder.g)
    with pytest.raises(KeyboardInterrupt):
        decoder.g.compile(optim.SGD([decoder.w], 0.1))(rows(0), 0)
    assert_same_bits(weights(decoder.g), before)


@pytest.mark.parametrize("way", ["walked", "replayed"])
def test_every_allocation_fails_in_turn(way):
    class Failing(Arena):
        left = -1

        def lease(self, nbytes, label=None):
            Failing.left -= 1
            return super().lease(2**60 if Failing.left == -1 else nbytes, label)

    decoder = Decoder(Builder(Failing(poison=True)))
    forward = forward_of(decoder.g, way)
    forward(rows(0), 0), forward(rows(1), 0)
    before = weights(decoder.g)
    for Failing.left in itertools.count():
        try:
            forward(rows(2), 0)
            break
        except ArenaExhausted:
            assert_same_bits(weights(decoder.g), before)
    assert decoder.length.data == 3


def test_a_replay_that_hands_over_to_the_walker_still_commits_or_undoes():
    class Changing(Node):
        dtype = "float64"

        def forward(self, y):
            return y.astype(self.dtype)

    for id in 0, 3:
        b, node = builder(), Changing()
        decoder = Decoder(b, then=lambda y, b=b, node=node: b.add(node, y))
        for seed in range(3):
            decoder.g.forward(rows(seed), 0)
        node.dtype, before = "float32", weights(decoder.g)
        if id == 0:
            decoder.g.forward(rows(3), id)
            assert (decoder.cache.data != before[1]).any(axis=(0, 2)).nonzero()[0] == [3]
            before = weights(decoder.g)
        with pytest.raises(GraphError, match="id 3"):
            decoder.g.forward(rows(4), 3)
        assert_same_bits(weights(decoder.g), before)


@every_way
@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_overlapping_writes_in_a_chain(way, dtype):
    cache, b = nn.Buffer(np.zeros(5, dtype)), builder_for(way)
    ones = ops.update_slice(cache, np.ones(3, dtype), b.input("first"))
    new = ops.update_slice(ones, np.zeros(2, dtype), 2)
    checked = ops.embedding(b.input("id"), np.ones((1, 1)))
    forward = forward_of(b.build(new, checked, updates={cache: new}), way)
    for _ in range(3):
        cache.data = start = np.array([0, 0, 0, 1, 1], dtype)
        with pytest.raises(GraphError, match="id 1"):
            forward(0, 1)
        assert_same_bits(cache.data, start)
        assert_same_bits([forward(0, 0)[0], cache.data], [np.array([1, 1, 0, 0, 1], dtype)] * 2)


@every_way
def test_other_readers_see_the_old_cache(way):
    cache, other, b = nn.Buffer(np.arange(3.0)), nn.Buffer(np.zeros(3)), builder_for(way)
    new = ops.update_slice(cache, b.input("x"), 1)
    for outputs, updates in [
        ((cache,), {cache: new}),
        ((cache + 0,), {cache: new}),
        ((cache, new), {cache: new}),
        ((other,), {cache: new, other: cache}),
    ]:
        forward = forward_of(b.build(*outputs, updates=updates), way)
        for value in 5.0, 6.0, 7.0:
            old = cache.data.copy()
            seen = np.reshape(forward(np.array([value])), (-1, 3))[0]
            assert_same_bits(other.data if other in updates else seen, old)
            assert cache.data.tolist() == [0, value, 2]


@every_way
def test_a_queue_that_the_pass_reads_is_written_at_its_end(way):
    queue, place, b = nn.Buffer(rows(0, SLOTS)[0]), nn.Buffer(0), builder_for(way)
    w, latest, x = Parameter(np.zeros(WIDTH)), nn.Buffer(np.zeros((2, WIDTH))), b.input("x")
    loss = (queue @ w).sum() * ops.embedding(b.input("id"), np.ones((1, 1)))
    updates = {queue: ops.update_slice(queue, latest, place), latest: x, place: (place + 2) % 4}
    step = step_of(g := b.build(loss, updates=updates), optim.SGD([w], 1), way)
    for seed in range(4):
        before, expected, trained = weights(g), queue.data.copy(), w.data - queue.data.sum(0)
        with pytest.raises(GraphError, match="id 1"):
            step(rows(seed)[:, 0], 1)
        assert_same_bits(weights(g), before)
        expected[seed % 2 * 2 :][:2] = latest.data
        step(rows(seed)[:, 0], 0)
        assert_same_bits(queue.data, expected)
        np.testing.assert_allclose(w.data, trained, 1e-12)
    assert way != "compiled" or step.plan.peak_bytes < queue.data.nbytes / 2


def test_a_map_that_reads_the_cache_is_not_fused_above_the_write():
    cache, b = nn.Buffer(np.zeros(4)), builder()
    x = b.input("x")
    early = ops.exp(x)
    new = ops.update_slice(cache, x[:1], 2)
    assert b.build(early + new, updates={cache: new}).compile()(np.ones(4))[2] == np.e + 1


def test_a_profile_counts_only_the_new_rows_and_leaves_the_cache_as_it_was():
    decoder = Decoder(builder())
    before = weights(decoder.g)
    profile = decoder.g.compile().profile(rows(0), 0, repeat=2)
    moved = [row.nbytes for row in profile.rows if row.kernel in ("gather", "scatter")]
    assert max(moved) == 2 * rows(0).nbytes + 8
    assert_same_bits(weights(decoder.g), before)


@pytest.mark.parametrize(
    ("update", "start", "axis", "cause"),
    [
        (np.ones((2, 4), int), 0, 1, r"\(2, 4\) does not fit x \(2, 3\)"),
        (np.ones((1, 2), int), 0, 1, "does not fit"),
        (np.ones(2, int), 0, 0, "does not fit"),
        (np.ones((2, 1)), 0, 1, "x is int64, and cannot hold an update that is float64"),
        (np.ones((2, 2), int), 2, 1, "start 2 is out of range: .* below 2"),
        (np.ones((2, 2), int), -1, 1, "start -1 is out of range"),
        (np.ones((2, 0), int), np.array(4), 1, "4 is out of range"),
        (np.ones((2, 2), int), 1.0, 1, "start must be a whole number"),
        (np.ones((2, 2), int), np.array(1.0), 1, "start must be one integer, not float64"),
        (np.ones((2, 2), int), np.array([0, 1]), 1, r"one integer, not int64 of shape \(2,\)"),
        (np.ones((2, 2), int), 0, 2, "axis 2 is out of range"),
    ],
)
def test_what_does_not_fit_is_refused(update, start, axis, cause):
    with pytest.raises(GraphError, match=cause):
        builder().build(ops.update_slice(np.zeros((2, 3), int), update, start, axis)).forward()


def test_a_start_may_be_a_symbolic_size():
    b = builder()
    x = b.input("x")
    step = b.build(ops.update_slice(x, x[:1], x.shape[0] - 1)).compile()
    assert step(np.arange(1, 4)).tolist() == [1, 2, 1]
    assert step(np.arange(1, 5)).tolist() == [1, 2, 3, 1]
