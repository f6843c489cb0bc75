"""Subnormals are kept, unless `flush_denormals` is asked for."""

import numpy as np
import pytest
from support.models import builder

import graph

TINY = np.full(1 << 20, 2.0**-120, "float32")  # enough for the pool's threads to share
SCALE = 2.0**-15


def subnormals(x):
    """Counted by their bits, since under the flush they compare equal to zero."""
    return np.count_nonzero(x.view(np.uint32))


@pytest.fixture(params=[1, 4])
def threads(request):
    before = graph.get_num_threads()
    graph.set_num_threads(request.param)
    yield
    graph.set_num_threads(before)


@pytest.mark.parametrize("compiled", [False, True])
def test_every_thread_flushes_inside_and_none_outside(threads, compiled):
    b = builder()
    g = b.build(b.input("x") * SCALE)
    scale = g.compile() if compiled else g.forward
    for _ in range(3):
        assert subnormals(scale(TINY)) == TINY.size
        with graph.flush_denormals():
            assert subnormals(scale(TINY)) == 0


def test_it_nests_covers_numpy_and_ends_with_an_exception():
    with pytest.raises(KeyError), graph.flush_denormals():
        with graph.flush_denormals():
            pass
        assert subnormals(TINY[:9] * SCALE) == 0
        raise KeyError
    assert subnormals(TINY[:9] * SCALE) == 9
