"""A rank on a device beside one on the CPU, with buckets that are summed during backward."""

import pytest
from support.models import weights
from support.ranks import batch, layers
from support.thread_ranks import on_ranks

from graph import GraphError, optim
from graph.distributed import buckets


def test_they_follow_accumulation_and_fail_together(engine, assert_agree, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 100)

    def run(comm):
        g = layers(engine="native" if comm.rank else engine)
        step, good = g.compile(optim.SGD(g.parameters(), 0.1), comm=comm), batch(comm.rank)
        with pytest.raises(GraphError, match="target"):
            step(**good if comm.rank else good | {"y": good["y"] + 3})
        step(**good)
        return [p.state.read() for p in g.parameters()]

    g = layers()
    whole = g.compile(optim.SGD(g.parameters(), 0.1), accumulate=2)
    whole(**batch(0)), whole(**batch(1))
    assert_agree(on_ranks(2, run), [weights(g)] * 2)
