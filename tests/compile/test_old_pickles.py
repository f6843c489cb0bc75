"""The results that release 0.1 could pickle still have the paths and the fields that it wrote."""

import pickle

from graph import BudgetError


def made(module, name, **fields):
    """As pickle makes an object: from its class's path and its attributes, with no `__init__`."""
    kind = pickle.loads(f"c{module}\n{name}\n.".encode())
    vars(item := kind.__new__(kind)).update(fields)
    return item


def test_a_budget_error_and_an_allocation():
    assert type(made("graph.compile.plan", "BudgetError")) is BudgetError
    allocation = pickle.loads(b"cgraph.compile.plan\nAllocation\n(Vrelu#1\nI64\nI12\nI0\nI3\ntR.")
    assert (allocation.label, allocation.nbytes, allocation.last) == ("relu#1", 12, 3)


def test_a_profile():
    names = {"node": "linear#0", "phase": "forward", "kernel": "matmul", "detail": "2x3"}
    row = made("graph.compile.profile", "Row", **names, seconds=0.5, flops=1e9, nbytes=8)
    profile = made("graph.compile.profile", "Profile", rows=[row, row])
    assert repr(profile).endswith("1000.0000 in 2 launches") and row.gflops == 2


def test_a_report():
    report = made("graph.report", "GraphReport", nodes=[made("graph.report", "Saves", node="a#1")])
    assert report.by_name == {"a": 0} and "saved by 1 node" in repr(report)
