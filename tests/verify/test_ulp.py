"""The ulp harness: green on our kernels, and red when a value or a gradient is out."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.processes import ROOT

from graph import Node, ops, verify
from graph.core.registry import REGISTRY
from graph.engines import _kernels
from graph.verify import Sample, Tape, UlpCase, read_reports, ulp
from graph.verify.__main__ import main
from graph.verify.ulp import sweep_points, ulps
from graph.verify.ulp_cases import ULP_CASES

EXP = next(case for case in ULP_CASES if case.name == "exp")
SOFTSIGN = UlpCase(
    "softsign",
    4,
    lambda x: x / (1 + ops.abs(x)),
    lambda x: (x / (1 + abs(x)), 1 / (1 + abs(x)) ** 2),
    (-0.3, 0.1, 0.45),
)


class Triple(Node):
    def forward(self, x):
        return 3 * x

    def backward(self, grad, x):
        return (3 * grad,)


@pytest.fixture(autouse=True)
def no_forced_isa(monkeypatch):
    monkeypatch.delenv("PINARENA_ISA", raising=False)


def test_every_op_is_green_on_every_isa_in_both_types():
    before = _kernels.isa()
    reports = ulp().require()
    seen = [(report.provenance.isa, report.provenance.dtype) for report in reports]
    assert seen == [(isa, dtype) for isa in _kernels.ISAS for dtype in ("float32", "float64")]
    assert {result.op for result in reports[0].results} >= set(REGISTRY)
    assert _kernels.isa() == before


def test_the_reference_engine_meets_the_same_budgets():
    cases = [replace(case, sweep=False) for case in ULP_CASES]
    assert len(ulp(cases, engine="numpy").require()) == 2


def test_a_case_keeps_its_earlier_name():
    assert Tape is UlpCase


def test_the_table_is_full():
    assert len(ULP_CASES) >= 26
    assert all(len(case.points) >= 3 for case in ULP_CASES)
    assert {"exp", "log", "tanh", "erf"} <= {case.name for case in ULP_CASES if case.sweep}


def test_the_budgets():
    """They are those that the manual promises."""
    rows = re.findall(r"^(\d+) \| (.*)", (ROOT / "docs/verification.md").read_text("utf-8"), re.M)
    budgets = {int(budget): " ".join(re.findall("`(.*?)`", names)) for budget, names in rows}
    assert {case.name.split()[-1]: case.budget for case in ULP_CASES} == {
        name: budget for budget, names in budgets.items() for name in names.split()
    }


@pytest.mark.parametrize(
    ("got", "exact", "expected"),
    [
        (1 + 3 * 2.0**-23, 1, 3),
        (1, 1 + 2.0**-24, 0.5),
        (0, 5 * 2.0**-149, 5),
        (0.0, -0.0, 0),
        (np.nan, np.nan, 0),
        (np.nan, 1, np.inf),
        (1, np.nan, np.inf),
        (np.inf, 1e39, 0),
        (-np.inf, np.inf, np.inf),
        (3e38, np.inf, np.inf),
        (np.inf, 3e38, np.inf),
    ],
)
def test_the_measure(got, exact, expected):
    assert ulps(np.array([got], "float32"), np.array([exact], "float64")) == expected


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_sweep_reaches_every_binade_of_both_signs(dtype):
    x, info = sweep_points(dtype, np.random.default_rng(0)), np.finfo(dtype)
    x = x[np.isfinite(x)]
    for side in (x[x > 0], x[x < 0]):
        binades = set(np.frexp(side)[1].tolist())
        assert binades >= set(range(info.minexp - info.nmant + 1, info.maxexp + 1))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_failure_names_the_case_the_point_and_the_ulps(dtype):
    skew = 1 + 32 * float(np.finfo(dtype).eps)
    case = UlpCase("skewed", 8, lambda x: ops.exp(x) * skew, EXP.exact, (0.0,))
    for report in ulp(case, dtype=dtype):
        assert "FAIL ulp skewed" in report.log()
        assert "forward: 32 ULPs, over the budget of 8, at x=0.0" in report.log()


def test_a_gradient_that_overflows_on_the_way_is_red_with_its_value_green():
    hypot = next(case for case in ULP_CASES if case.name == "hypot")

    def naive_gradient(a, b):
        naive = ops.minimum(ops.sqrt(a * a + b * b), 1e30)
        return naive - ops.stop_gradient(naive) + ops.stop_gradient(ops.hypot(a, b))

    case = replace(hypot, function=naive_gradient, points=((3, 4), (1e20, 1e20)))
    result = ulp(case, dtype="float32")[0]["hypot"]
    assert result.forward.ok
    assert "x0=1e+20, x1=1e+20" in result.gradients["x0"].worst


def test_a_sweep_finds_what_the_points_miss():
    def flushed(x):
        return ops.where((x < -88) & (x > -1000), 0, ops.exp(x))

    report = ulp(replace(EXP, function=flushed), dtype="float32")[0]
    assert (report["exp"].status, report["exp sweep"].status) == ("passed", "failed")


def test_a_case_that_widens_its_type_is_red():
    case = replace(EXP, function=lambda x: ops.exp(x.astype("float64")), sweep=False)
    assert "its result is float64" in ulp(case, dtype="float32")[0].log()


def test_a_node_with_no_case_is_held_to_float64():
    def samples(rng):
        yield Sample(rng.normal(size=7))

    class Coarse(Triple):
        def forward(self, x):
            return (3 * x + 4096) - 4096

    assert ulp(verify.subject(Triple, samples))
    result = ulp(verify.subject(Coarse, samples))[0]["Coarse"]
    assert "over the budget of 64, at sample 0" in result.forward.worst
    assert not ulp(verify.subject(Triple, samples), dtype="float64"), "it has only itself"


def test_a_new_op_is_checked_with_no_case_and_says_that_it_has_no_budget(monkeypatch):
    def samples(rng):
        yield Sample(rng.normal(size=7))

    monkeypatch.setenv("PINARENA_ISA", _kernels.isa())
    for name in list(REGISTRY):
        monkeypatch.delitem(REGISTRY, name)
    monkeypatch.setitem(REGISTRY, "Triple", verify.subject(Triple, samples))
    result = ulp(dtype="float32")[0]["Triple"]
    assert result.forward.compared == result.gradients["x0"].compared == 7
    assert re.search(r"^PASS .*no budget of its own: \S+ of 64 ULPs", result.line("ulp"))


def test_a_case_that_raises_is_errored_and_the_rest_still_run():
    broken = replace(SOFTSIGN, name="broken", exact=lambda x: (x,))
    report = ulp([broken, SOFTSIGN], dtype="float32")[0]
    assert (report.errored, report.passed) == (1, 1)


@pytest.mark.parametrize("budget", [np.nan, np.inf, -1])
def test_a_budget_that_cannot_fail_is_refused(budget):
    with pytest.raises(ValueError, match="the budget must be finite"):
        replace(SOFTSIGN, budget=budget)


def test_an_exact_value_that_repeats_the_rounding_is_red():
    def narrow(x):
        return np.exp(x.astype("float32")) - 1, np.exp(x)

    case = UlpCase("naive", 4, lambda x: ops.exp(x) - 1, narrow, (1e-9,))
    assert "its exact value is only float32" in str(ulp(case, dtype="float32"))


def test_a_backward_that_ignores_its_gradient_is_red():
    class Constant(Triple):
        def backward(self, grad, x):
            return (np.full_like(x, 3),)

    for node in Triple, Constant:
        function = verify.subject(node, list).function
        case = UlpCase("triple", 1, function, lambda x: (3 * x, 3), (0.3, 2.0))
        assert ulp(case).ok == (node is Triple)


def test_an_op_with_no_case_is_not_left_out_of_float64():
    for report in ulp(["exp", "softmax"], dtype="float64").require():
        assert report["softmax"].forward.compared > 0


def test_the_command_line(tmp_path, capsys):
    path = tmp_path / "ulp.json"
    assert main(["ulp", "--op", "tanh", "rosenbrock", "--json", str(path)]) == 0
    assert "PASS ulp tanh sweep" in capsys.readouterr().out
    reports = read_reports(path)
    assert len(reports) == 2 * len(_kernels.ISAS)
    assert 0 < reports[0]["tanh sweep"].details["max_ulps"] <= 16
