"""`Arena.trim` takes back a compiled step's workspace."""

import pytest
from support.models import Cube, assert_same_bits, rows, tiny_mlp, weights

from graph import optim


@pytest.mark.parametrize("accumulate", [1, 3])
def test_the_workspace_of_one_large_batch_comes_back(accumulate):
    def train(trim):
        g = tiny_mlp()
        step = g.compile(optim.AdamW(g.parameters()), accumulate=accumulate)
        losses, large = [step(**rows(0, 100_000))], step.plan.peak_bytes
        losses.append(step(**rows(1)))
        if trim:
            assert g.arena.trim() >= large
            assert g.arena.stats().live_bytes == 0
        losses += [step(**rows(seed)) for seed in range(4)]
        assert (g.arena.stats().live_bytes < large / 100) == trim
        return [*losses, *weights(g)]

    assert_same_bits(train(True), train(False))


def test_a_call_that_is_running_keeps_its_workspace():
    class Trimming(Cube):
        def forward(self, x):
            g.arena.trim()
            return super().forward(x)

    g, results = tiny_mlp(Trimming), []
    for it in (g, tiny_mlp(Cube)):
        step = it.compile(optim.SGD(it.parameters()))
        results.append([*[step(**rows(seed)) for seed in range(3)], *weights(it)])
    assert_same_bits(*results)
