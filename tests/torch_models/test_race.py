"""The benchmark of PyTorch models counts a time only if its contender did the same work."""

from importlib import import_module

import numpy as np
import pytest
from support.processes import ROOT


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    result, report = import_module("steps.race").Result, import_module("unchanged.report")

    def check(case, eager, ours):
        losses = {"eager": eager, "step": ours}
        report.check_agreement(case, {n: result(0, np.array(it)) for n, it in losses.items()})

    return check


def test_losses_must_agree_at_every_step_unless_there_is_dropout(check):
    eager, other_masks = [3, 2.5, 2, 1.9], [3.1, 2.4, 2.1, 1.95]
    check("bert", eager, other_masks)
    for case, ours in [("mlp", other_masks), ("bert", [3, 3, 3, 3]), ("bert", [3, 2, 2, np.nan])]:
        with pytest.raises(SystemExit, match="step gives"):
            check(case, eager, ours)
    with pytest.raises(SystemExit, match="does not fall"):
        check("mlp", [3, 3, 3], [3, 3, 3])
