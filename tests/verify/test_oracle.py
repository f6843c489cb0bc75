"""oracle: every op agrees with PyTorch, and a node that does not is red."""

import re
import sys

import numpy as np
import pytest
from support.models import Cube
from support.subjects import WrongGradient, samples, subject

from graph import Node, verify
from graph.core.registry import REGISTRY
from graph.verify import oracle


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_every_op_in_float64(torch):
    (report,) = oracle(dtype="float64").require()
    assert report.passed == len(REGISTRY)
    assert "differs on purpose: The gradient at the origin" in report["hypot"].line("oracle")


def test_a_wrong_gradient_is_red_in_both_types_with_its_forward_green(torch):
    reports = oracle([subject(Cube), subject(WrongGradient)])
    assert [report.provenance.dtype for report in reports] == ["float32", "float64"]
    for report in reports:
        assert report["Cube"].status == "passed"
        assert report["WrongGradient"].forward.ok
        assert not report["WrongGradient"].gradients["x0"].ok


def test_an_override_is_for_one_dtype(torch):
    loose = subject(WrongGradient, overrides={"float32": {"gradient_rtol": 2e-3}})
    assert [report.ok for report in oracle(loose)] == [True, False]


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda x: x**3 + 1e-3, "forward: sample"),
        (lambda x: (x**3).ravel(), r"shape \(21,\), expected \(3, 7\)"),
        (lambda x: (x**3).astype(np.float64), "it gives .*float64.*, and the twin .*float32"),
    ],
)
def test_a_wrong_value_shape_or_dtype_is_red(torch, forward, words):
    class Wrong(Cube):
        infer = Node.infer

        def forward(self, x):
            super().forward(x)
            return forward(x)

    (report,) = oracle(subject(Wrong), dtype="float32")
    assert not report
    assert re.search(words, report.log())


def test_with_no_twin_it_is_red(torch):
    assert "the oracle needs a twin" in oracle(verify.subject(Cube, samples))[0]["Cube"].error


def test_with_no_pytorch_it_is_red(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    reports = oracle("exp")
    assert not reports
    assert "pip install 'pinarena[torch]'" in str(reports)
