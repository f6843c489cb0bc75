"""Many more random graphs and bad calls than the test suite has time for."""

from support.bad_calls import check_bad_calls
from support.fuzz import check_compiled, check_engines

from graph.core.registry import REGISTRY


def graphs(count=1000):
    for seed in range(1000, 1000 + count):
        check_compiled(seed)
        check_engines(seed)
    print(f"{count:,} random graphs")


def calls(count=1000):
    for name in REGISTRY:
        check_bad_calls(name, seed=1, count=count)
    print(f"{count * len(REGISTRY):,} bad calls")
