"""A head in tiles has the bits of the CPU's whole one, and a bad target stops the step."""

import pytest
from support.heads import CLASSES, SMALL, batch, model, whole_logits
from support.models import assert_same_bits

from graph import optim
from graph.compile import heads
from graph.engines.errors import BadIndexError

pytestmark = pytest.mark.usefixtures("gpu")
pytest.importorskip("cupy")


def test_tiles_change_no_bit_and_a_bad_target_changes_nothing(monkeypatch):
    results, bad = [], batch(1)
    bad["y"][-1, -1] = CLASSES
    for engine, tilings in ("native", heads.TILINGS), ("cuda", (SMALL._replace(rows=2),)):
        monkeypatch.setattr(heads, "TILINGS", tilings)
        g = model(engine=engine)
        step = g.compile(optim.SGD(g.parameters(), lr=1.0))
        loss = step(**batch(0))
        with pytest.raises(BadIndexError, match=f"target {CLASSES} "):
            step(**bad)
        results.append([loss, *[p.state.read() for p in g.parameters()]])
    assert not whole_logits(step.plan)
    assert_same_bits(*results)
