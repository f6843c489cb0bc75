"""A Label names the owner of blocks and pins, whatever its text says."""

import copy
import pickle

import pytest

from arena import Arena, Label


@pytest.mark.parametrize("trace", [False, True])
def test_one_text_with_three_owners_makes_three_holders(trace):
    a = Arena(trace=trace)
    labels = [Label("cache", "decoder"), Label("cache", "encoder"), "cache"]
    blocks = [a.lease(64 * size, label) for size, label in zip((3, 2, 1), labels)]
    assert [block.owner for block in blocks] == ["decoder", "encoder", None]
    holders = a.report().holders
    assert [(it.label, it.owner, it.node) for it in holders] == [
        ("cache", "decoder", "decoder"),
        ("cache", "encoder", "encoder"),
        ("cache", None, None),
    ]
    assert [it.site is not None for it in holders] == [trace] * 3


def test_the_owner_of_a_pin_comes_before_the_owner_of_the_block():
    a = Arena()
    block = a.alloc(64, Label("output", "writer"))
    with a.pinned(block, Label("saved", "reader")):
        (holder,) = a.report().to_dict()["holders"]
    assert holder["node"] == "reader" and "owner" not in holder
    assert a.report().holders[0].owner == "writer"


def test_equal_labels_share_a_holder_and_survive_copies():
    a, label = Arena(), Label("cache", owner="decoder")
    for each in (label, copy.deepcopy(label), pickle.loads(pickle.dumps(label))):
        assert (each, each.owner, hash(each)) == ("cache", "decoder", hash("cache"))
        a.alloc(64, each)
    assert [it.blocks for it in a.report().holders] == [3]


def test_an_owner_is_text():
    with pytest.raises(TypeError, match="must be str, not int"):
        Label("cache", 3)
