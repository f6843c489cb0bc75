"""A fault that the GPU has yet to report stops the updates that are queued among backward."""

import numpy as np
import pytest
from support.early import VOCABULARY, busy_model, ids, state_of, updates_early
from support.models import assert_same_bits

from graph import optim
from graph.compile.passes import early_updates
from graph.engines.errors import BadIndexError


def test_a_bad_index_changes_nothing_and_a_good_step_follows_the_cpu(
    assert_follows_cpu, monkeypatch
):
    monkeypatch.setattr(early_updates, "_BUCKET_BYTES", 128)

    def run(engine):
        g = busy_model(engine)
        step = g.compile(opt := optim.AdamW(g.parameters(), 0.1))
        step(**ids(0))
        state = state_of(g, [opt])
        with pytest.raises(BadIndexError):
            step(**ids(1) | {"y": np.full(6, VOCABULARY)})
        assert updates_early(step)
        assert_same_bits(state_of(g, [opt]), state)
        return state

    assert_follows_cpu(run)
