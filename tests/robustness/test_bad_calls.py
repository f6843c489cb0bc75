import pytest
from support.bad_calls import check_bad_calls

from graph import GraphError
from graph.core.registry import REGISTRY


@pytest.mark.parametrize("name", sorted(REGISTRY))
def test_a_spoilt_call_works_or_names_the_cause(name):
    check_bad_calls(name, seed=0, count=80)


@pytest.mark.parametrize("name", ["group_norm", "split"])
def test_none_in_place_of_an_array_is_named(name):
    with pytest.raises(GraphError, match=f"{name}: an operand is None"):
        REGISTRY[name].function(None, 2)
