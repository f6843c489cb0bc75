"""Checks, for any engine, of steps whose gradients are not finite."""

import numpy as np
import pytest
from support.models import assert_clean, assert_same_bits, builder, rows
from support.optimizers import Lion, everything, linear

from graph import GraphError, Parameter, nn, ops, optim


def stateful(engine, **options):
    """A step that changes every kind of state, and a function that reads it all."""
    b, rng = builder(engine), np.random.default_rng(0)
    first, second = nn.Linear(5, 4, rng=rng), nn.Linear(4, 3, rng=rng)
    hidden = ops.dropout(nn.BatchNorm1d(4)(first(b.input("x"))), 0.3)
    mean, cache, at = [
        Parameter(np.zeros(shape, "float32"), requires_grad=False) for shape in (4, (32, 4), ())
    ]
    updates = {
        mean: 0.9 * mean + hidden.mean(0),
        cache: ops.update_slice(cache, hidden[:1], at.astype("int64"), axis=0),
        at: at + 1,
    }
    loss = ops.cross_entropy(second(hidden), y := b.input("y")) + 0 * updates[cache].sum()
    g = b.build(loss, ops.sum(y), updates=updates)
    opts = [optim.AdamW(first.parameters(), max_grad_norm=0.1), Lion(second.parameters())]
    states = [*(p.state for p in g.schedule.parameters.values()), g.rng]
    return g, g.compile(opts, **options), lambda: [*(s.read() for s in states), *everything(opts)]


def poisoned(seed):
    batch = rows(seed)
    batch["x"][1, 2] = np.nan
    return batch


def check_skips(engine, choice, accumulate):
    """It follows a step that never saw the bad calls, nor those that shared an update with them."""
    g, step, state = stateful(engine, accumulate=accumulate, on_nonfinite=choice)
    _, twin, twin_state = stateful(engine, accumulate=accumulate, on_nonfinite="ignore")
    for bad in range(accumulate):
        *batches, last = [(poisoned if i == bad else rows)(i) for i in range(accumulate)]
        for batch in batches:
            step(**batch)
        if choice == "raise":
            with pytest.raises(GraphError, match=r"not finite \(their norm is nan\)"):
                step(**last)
        else:
            loss, total = step(**last)
            assert np.isnan(loss) and total == last["y"].sum()
        assert (step.skipped, step.accumulated) == (bad + 1, 0) and np.isnan(step.grad_norm)
        assert_same_bits(state(), twin_state())
        assert_clean(g.arena)
        for i in range(accumulate):
            assert_same_bits(step(**rows(i)), twin(**rows(i)))
        assert_same_bits(state(), twin_state())
        assert step.grad_norm == twin.grad_norm > 0


def check_default(engine, compiled, bad):
    w, v = Parameter(np.ones(2, "float32")), Parameter(np.ones(3, "float32"))
    opt = optim.AdamW([w, v], max_grad_norm=1.0)
    step = linear(opt, compiled, engine)
    for _ in range(3):  # opt.step() runs at once, then records, and then replays
        before = everything(opt)
        with pytest.warns(RuntimeWarning, match="skipped") as caught:
            step(np.float32([1, bad]), np.ones(3, "float32"))
        assert len(caught) == 1 and "tests" in caught[0].filename
        assert_same_bits(everything(opt), before)
    step(np.float32([1, 3e38]), np.ones(3, "float32"))
    assert opt.state[w]["step"].read() == 1 and np.isfinite(w.state.read()).all()
