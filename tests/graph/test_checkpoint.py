import numpy as np
from support.models import Cube, assert_clean, assert_same_bits, builder, grads, tiny_gpt, tokens

from graph import Parameter, checkpoint, ops


def test_dropout_inside_is_redrawn_the_same_and_later_draws_match():
    def run(wrap):
        b = builder()
        x = b.input("x", requires_grad=True)
        inner = wrap(lambda v: ops.dropout(v, 0.5), x)
        g = b.build(ops.sum(inner), inner, ops.dropout(x, 0.5))
        draws = []
        for _ in range(3):
            _, mask, later = g.forward(np.ones(64))
            assert_same_bits(g.backward()["x"], mask)
            assert set(mask) == {0, 2}
            draws += [mask, later]
        return draws

    assert_same_bits(run(checkpoint), run(lambda fn, x: fn(x)))


def test_it_lowers_the_peak_and_changes_no_bit():
    results, peaks, plans = [], [], []
    for flag in (False, True):
        g = tiny_gpt(layers=8, context=64, dropout=0.1, checkpoint=flag)
        batch = tokens(0, batch=8, time=64)
        loss = g.forward(**batch)
        g.backward()
        results.append([loss, *[grad.copy() for grad in grads(g)]])
        peaks.append(g.arena.stats().high_water)
        step = g.compile(backward=True)
        step(**batch)
        plans.append(step.plan.peak_bytes)
    assert_same_bits(*results)
    assert peaks[1] < 0.5 * peaks[0]
    assert plans[1] < 0.5 * plans[0]


def test_nested_segments_with_captured_values_and_several_outputs():
    runs = []

    class Counts(Cube):
        def forward(self, x):
            runs.append(self)
            return super().forward(x)

    def run(wrap):
        b, w = builder(), Parameter(np.linspace(0.1, 0.9, 5))
        x = b.input("x", requires_grad=True)
        captured = ops.tanh(x)

        def outer(v):
            inner = wrap(lambda u: b.add(Counts(), u * w) + captured, ops.exp(v))
            return inner * v, ops.sigmoid(inner) / v.shape[0]

        first, second = wrap(outer, x)
        g = b.build(ops.sum(first * second + captured))
        loss = g.forward(np.linspace(-1, 1, 5))
        b.arena.reset(retain=True)
        result = [loss, g.backward()["x"], w.grad]
        assert_clean(b.arena)
        return result

    plain = run(lambda fn, v: fn(v))
    assert len(runs) == 1
    assert_same_bits(run(checkpoint), plain)
    assert len(runs) == 1 + 3
