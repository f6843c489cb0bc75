import numpy as np
import pytest
from support.bad_calls import check_bad_calls, check_message

from graph import GraphError
from graph.core.registry import REGISTRY, Sample


@pytest.mark.parametrize("name", sorted(REGISTRY))
def test_a_spoilt_call_works_or_names_the_cause(name):
    check_bad_calls(name, seed=0, count=80)


@pytest.mark.parametrize(
    ("message", "lacks"),
    [
        ("softmax#0: invalid input", "cause"),
        ("softmax#0: shape (4, 4) is wrong", "cause"),
        ("exp#1: axis 7 is out of range for shape (2, 3)", "op"),
        ("axis 7 is out of range for shape (2, 3)", "op"),
    ],
)
def test_a_vague_message_is_found(message, lacks):
    call = REGISTRY["softmax"], Sample(np.ones((2, 3)), axis=7), {"axis": 7}
    check_message("softmax#0: axis 7 is out of range for shape (2, 3)", *call)
    with pytest.raises(AssertionError, match=f"does not name the {lacks}"):
        check_message(message, *call)


@pytest.mark.parametrize("name", ["group_norm", "split"])
def test_none_in_place_of_an_array_is_named(name):
    with pytest.raises(GraphError, match=f"{name}: an operand is None"):
        REGISTRY[name].function(None, 2)
