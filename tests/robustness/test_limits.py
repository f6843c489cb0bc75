import numpy as np
import pytest
from support.models import builder

from graph import Builder, GraphError, Parameter, ops
from graph.core import schedule


def chain(length):
    b, w = Builder(), Parameter(np.zeros(2))
    x = w
    for _ in range(length):
        x = x + 1.0
    return b.build(ops.sum(x)), w


@pytest.mark.slow
def test_a_chain_of_100_000_nodes():
    g, w = chain(100_000)
    assert g.forward() == 200_000
    g.backward()
    assert w.grad.tolist() == [1, 1]


def test_a_compiled_chain_of_10_000_nodes():
    g, w = chain(10_000)
    assert g.compile(backward=True)() == 20_000
    assert w.grad.tolist() == [1, 1]


def test_too_many_nodes_are_refused(monkeypatch):
    monkeypatch.setattr(schedule, "MAX_NODES", 50)
    chain(49)
    with pytest.raises(GraphError, match="at most 50 nodes"):
        chain(50)


def test_a_view_of_more_than_2_to_the_31_elements():
    b = builder()
    wide = ops.broadcast_to(b.input("x"), (2**16 + 1, 2**15))
    sums = b.build(ops.sum(wide, axis=1)).forward(np.ones(2**15, "float32"))
    assert (sums == 2**15).all()
