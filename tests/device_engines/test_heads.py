"""A head in tiles follows the CPU's whole one, and a bad target stops the step."""

import pytest
from support.heads import CLASSES, SMALL, batch, model, whole_logits

from graph import optim
from graph.compile.passes import heads
from graph.engines.errors import BadIndexError


def test_tiles_and_a_bad_target_change_nothing(engine, assert_agree, monkeypatch):
    results, bad = [], batch(1)
    bad["y"][-1, -1] = CLASSES
    for name, tilings in ("native", heads.TILINGS), (engine, (SMALL._replace(rows=2),)):
        monkeypatch.setattr(heads, "TILINGS", tilings)
        g = model(engine=name)
        step = g.compile(optim.SGD(g.parameters(), lr=1.0))
        loss = step(**batch(0))
        with pytest.raises(BadIndexError, match=f"target {CLASSES} "):
            step(**bad)
        results.append([loss, *[p.state.read() for p in g.parameters()]])
    assert bool(whole_logits(step.plan)) != step.provenance()["portable_bits"]  # tiles need them
    assert_agree(results[1], results[0])
