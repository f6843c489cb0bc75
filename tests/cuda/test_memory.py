"""An arena's growth and its copies, as only a real driver can confirm them."""

import numpy as np
import pytest

from arena import Arena, ArenaExhausted
from arena.devices import address_of, device_of

pytestmark = pytest.mark.usefixtures("gpu")
MIB = 1 << 20


def read(a, *arrays):
    copies = [(np.empty(it.shape, it.dtype), address_of(it)) for it in arrays]
    device_of(a).download_all(copies)
    return [target for target, _ in copies]


def test_copies_and_fills_cross_the_pieces_of_a_slab_that_grows_and_is_trimmed():
    a, values = Arena(device="cuda"), np.arange(5 * MIB)
    first = a.array([1.5])
    for _ in range(2):
        with a.pinned(first), a.step():
            found = read(a, first, a.array(values), a.zeros(3), a.zeros(30 * MIB, "uint8"))
        assert found[0] == 1.5 and np.array_equal(found[1], values)
        assert not found[2].any() and not found[3].any()
        assert a.trim() >= 64 * MIB


def test_a_request_for_all_of_the_gpu_is_refused_and_keeps_nothing():
    a, other = Arena(device="cuda"), Arena("64MiB", device="cuda")
    with pytest.raises(ArenaExhausted, match=r"cannot grow: GPU \d+ has only"):
        a.alloc(a.stats().capacity)
    assert a.trim() == 0
    assert read(a, a.array([2.5])) == read(other, other.array([2.5]))
