import pytest
from support.bad_calls import check_bad_calls

from graph.core.registry import REGISTRY


@pytest.mark.parametrize("name", sorted(REGISTRY))
def test_a_spoilt_call_works_or_names_the_cause(name):
    check_bad_calls(name, seed=0, count=80)
