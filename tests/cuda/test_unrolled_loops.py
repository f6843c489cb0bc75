"""A compiled step's scans are part of its CUDA graph."""

import numpy as np
import pytest
from support.models import builder

from graph import Parameter, checkpoint, ops, optim, scan


@pytest.mark.parametrize("wrap", [lambda f, x: f(x), checkpoint], ids=["plain", "checkpoint"])
def test_a_step_with_a_scan_is_one_graph_launch_and_one_wait(emulator, wrap):
    b, table = builder("cuda"), Parameter(np.ones((4, 3), "float32"))

    def body(h, ids):
        return ops.tanh(h * ops.embedding(ids, table)), None

    g = b.build(wrap(lambda ids: scan(body, table[0], ids)[0], b.input("ids")).sum())
    step, ids = g.compile(optim.SGD([table], 0.1)), np.arange(11) % 4

    def counts():
        names = "graph_launches", "waits", "kernel_launches"
        return np.array([*[emulator.variable(it).value for it in names], g.arena.stats().allocs])

    step(ids)
    before = counts()
    step(ids)
    assert (counts() - before).tolist() == [1, 1, 0, 0]
