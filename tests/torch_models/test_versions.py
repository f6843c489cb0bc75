"""Which PyTorch `graph.torch` accepts, and when it is imported."""

import re
import tomllib
from contextlib import nullcontext

import pytest
import torch
from packaging.requirements import Requirement
from support.processes import ROOT, output_of

from graph import GraphError
from graph.torch import versions


@pytest.mark.parametrize("version", ["2.1.3+cpu", "2.12.1", "2.13.0", "2.14.1+cu130", "2.15.0"])
def test_the_versions_of_pytorch_that_are_accepted_are_those_of_the_extra(monkeypatch, version):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    (extra,) = project["optional-dependencies"]["torch"]
    monkeypatch.setattr(torch, "__version__", version)
    message = re.escape(f"2.13 and 2.14, and this is {version}: run `pip install '{extra}'`")
    declared = version in Requirement(extra).specifier
    with nullcontext() if declared else pytest.raises(GraphError, match=message):
        versions.check_pytorch()


def test_pytorch_is_imported_with_graph_torch_and_not_before():
    code = (
        "import sys, graph; print('torch' in sys.modules); import graph.torch; print(graph.torch)"
    )
    before, after = output_of("-c", code).splitlines()
    assert before == "False" and "graph.torch" in after
