import numpy as np
import pytest
from support.models import builder
from support.processes import output_of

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


UNDER_A_LIMIT = """
import resource
import numpy as np, pytest
from arena import Arena, ArenaExhausted
from graph import Builder

resource.setrlimit(resource.RLIMIT_AS, (4 << 30,) * 2)
builders = [Builder() for _ in range(100)]
graphs = [b.build(b.input("x") + i) for i, b in enumerate(builders)]
assert [g.forward(1.0) for g in graphs] == [*range(1, 101)]

a = builders[50].arena
with a.use():
    large = np.empty(1000, "uint8")
    large.resize(5 << 20, refcheck=False)  # in place, past what is mapped
    large[-1] = 7
    huge = np.empty(2 << 30, "uint8")
huge[-1] = 9
with pytest.raises(ArenaExhausted, match=r"(?s)2.0 GiB.*no cap.*only 4.0 GiB in all .ulimit -v"):
    builders[99].arena.alloc(2 << 30)
with pytest.raises(MemoryError, match="a capacity of 3.0 GiB: .* only 4.0 GiB in all .ulimit -v"):
    Arena("3GiB")
assert (large[-1], huge[-1]) == (7, 9) and a.owns(large) and a.owns(huge)
assert [g.forward(1.0) for g in graphs] == [*range(1, 101)]
for b in builders:
    b.arena.trim(), b.arena.check()

del large, huge, a, builders[50], graphs[50]
builders[-1].arena.empty(2 << 30, "uint8")[-1] = 1
"""


@pytest.mark.slow
def test_many_builders_under_a_limit_on_address_space_and_any_can_grow():
    output_of("-c", UNDER_A_LIMIT, OPENBLAS_NUM_THREADS="1")


def test_a_view_of_more_than_2_to_the_31_elements():
    b = builder()
    wide = ops.broadcast_to(b.input("x"), (2**16 + 1, 2**15))
    sums = b.build(ops.sum(wide, axis=1)).forward(np.ones(2**15, "float32"))
    assert (sums == 2**15).all()
