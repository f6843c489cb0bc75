"""`updates=` and a cache in place on a device, which reports a fault only later."""

import numpy as np
import pytest
from support.models import assert_same_bits, builder
from support.ways import forward_of

from graph import GraphError, nn, ops


@pytest.mark.parametrize("way", ["replayed", "compiled"])
def test_updates_are_assigned_together_or_not_at_all(engine, way):
    cache, length = nn.Buffer(np.zeros((2, 3), "float32")), nn.Buffer(0)
    first, second, b = nn.Buffer(np.float32(1)), nn.Buffer(np.float32(2)), builder(engine)
    new = ops.update_slice(cache, b.input("x"), length, 1)
    total = new.sum() * ops.embedding(b.input("id"), np.ones((1, 1), "float32"))
    updates = {cache: new, length: length + 1, first: second, second: first}
    log = nn.Buffer(np.zeros(3, int))
    updates[log] = ops.update_slice(log, length[None] + 1, length)
    forward = forward_of(b.build(total, updates=updates), way)

    def refused(cause, *inputs):
        before = [p.state.read() for p in updates]
        with pytest.raises(GraphError, match=cause):
            forward(*inputs)
        assert_same_bits([p.state.read() for p in updates], before)

    x = np.array([[1], [2]], "float32")
    for calls in 1, 2, 3:
        refused("id 1 is out of range", x, 1)
        assert forward(x, 0) == 3 * calls
    refused("update_slice#0: index 3 is out of range", x, 0)
    assert [p.state.read().tolist() for p in updates] == [[[1] * 3, [2] * 3], 3, 2, 1, [1, 2, 3]]


@pytest.mark.parametrize("way", ["replayed", "compiled"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_decoder_attends_to_its_key_value_cache(assert_follows_cpu, way, dtype):
    x = np.random.default_rng(0).normal(size=(2, 7, 8)).astype(dtype)

    def run(engine):
        b, project = builder(engine), nn.Linear(8, 8, dtype=dtype, rng=np.random.default_rng(1))
        cache, length, new = nn.Buffer(np.zeros((2, 9, 8), dtype)), nn.Buffer(0), b.input("x")
        keys = ops.update_slice(cache, project(new), length, 1)
        visible = ops.arange(9) <= length + ops.arange(new.shape[1])[:, None]
        y = ops.attention(new, keys, keys, 2, mask=visible)
        forward = forward_of(b.build(y, updates={cache: keys, length: length + new.shape[1]}), way)
        outputs = [forward(part) for part in np.split(x, [3, 4, 5, 6], 1)]
        assert length.state.read() == 7
        return outputs, cache.state.read()

    assert_follows_cpu(run)
