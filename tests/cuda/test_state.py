"""`updates=` and a cache in place on the CUDA engine, which reports a fault only later."""

import numpy as np
import pytest
from support.models import assert_same_bits, builder
from support.ways import forward_of

from graph import GraphError, nn, ops

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("way", ["replayed", "compiled"])
def test_updates_are_assigned_together_or_not_at_all(way):
    cache, length = nn.Buffer(np.zeros((2, 3), "float32")), nn.Buffer(0)
    first, second, b = nn.Buffer(1.0), nn.Buffer(2.0), builder("cuda")
    new = ops.update_slice(cache, b.input("x"), length, 1)
    total = new.sum() * ops.embedding(b.input("id"), [[1.0]])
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
