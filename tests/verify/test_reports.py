"""The one diff, the one table and the one report."""

import json
from dataclasses import replace
from math import inf, isnan, nan

import numpy as np
import pytest
from support.models import Cube
from support.subjects import KeepsAField, Raises, samples, subject

from graph import verify
from graph.verify import TOLERANCES, Reports, read_reports, write_reports
from graph.verify.diff import BITWISE, compare
from graph.verify.tolerances import Tolerance

HARNESSES = pytest.mark.parametrize("name", ["gradcheck", "oracle", "parity", "ulp", "invariance"])


def first_report(name, ops):
    if name == "oracle":
        pytest.importorskip("torch")
    outcome = getattr(verify, name)(ops)
    return outcome[0] if isinstance(outcome, Reports) else outcome


@pytest.mark.parametrize(
    ("got", "want", "ok", "max_abs"),
    [
        (1.25, 1.0, True, 0.25),
        (1.5, 1.0, False, 0.5),
        (inf, inf, True, 0),
        (nan, nan, True, 0),
        (1.0, inf, False, inf),
        (1e308, inf, False, inf),
        (-inf, inf, False, inf),
        (inf, 1.0, False, inf),
        (nan, 1.0, False, inf),
        (1.0, nan, False, inf),
        ([inf, 5.0], [inf, 1.0], False, 4),
        ([1.0, 1.0], [1.0], False, inf),
        (101, 100, False, 1),
        (1.0, 1, False, inf),
    ],
)
def test_the_diff(got, want, ok, max_abs):
    diff = compare(got, want, Tolerance(atol=0.125, rtol=0.125))
    assert (diff.ok, diff.max_abs) == (ok, max_abs)


def test_bitwise_tells_zeros_and_types_apart():
    assert compare([0.0, nan], [0.0, nan], BITWISE).ok
    assert not compare(-0.0, 0.0, BITWISE).ok
    assert not compare(np.float32(1), 1.0, BITWISE).ok


def test_the_default_tolerances():
    plain, summed = (TOLERANCES["float32"][kind] for kind in ("elementwise", "accumulating"))
    assert plain.forward == summed.forward == (1e-6, 1e-5)
    assert (plain.gradient_rtol, summed.gradient_rtol) == (1e-4, 1e-3)


def test_a_tolerance_is_changed_as_any_named_tuple_is():
    assert Tolerance(1, 2, of_largest=3)._replace(atol=4).over([10]) == (34, 2)
    assert Tolerance._make([1, 2]).over([10]) == (1, 2)


@HARNESSES
def test_an_op_that_raises_is_errored_and_the_rest_still_run(name):
    report = first_report(name, ["add", subject(Raises), "multiply"])
    assert (report.ok, report.passed, report.failed, report.errored) == (False, 2, 0, 1)
    lines = report.log().splitlines()
    assert [line.split()[0] for line in lines] == ["PASS", "FAIL", "PASS", "RED"]
    assert "no backward yet" in lines[1]
    assert "subjects.py" in report["Raises"].details["traceback"]
    with pytest.raises(AssertionError, match=r"^FAIL .* Raises"):
        report.require()


@HARNESSES
def test_a_run_that_checked_nothing_is_red(name):
    report = first_report(name, [])
    assert not report
    assert "nothing was checked" in report.problems
    for drawn in ([], [verify.Sample(np.empty((0, 3)))], [verify.Sample(np.full((3, 2), inf))]):
        record = verify.subject(Cube, lambda rng, drawn=drawn: drawn, lambda torch, x: x**3)
        with np.errstate(invalid="ignore"):
            assert not first_report(name, record)


@HARNESSES
def test_a_subject_that_exits_is_errored(name):
    class Exits(Cube):
        def forward(self, x):
            raise SystemExit(0)

    assert "SystemExit" in first_report(name, subject(Exits))["Exits"].error


@HARNESSES
def test_a_limit_that_passes_everything_is_refused_in_any_record(name):
    record = replace(subject(Cube), overrides={"float32": {"forward_atol": nan}})
    with pytest.raises(ValueError, match="a finite limit"):
        first_report(name, record)


def test_of_two_results_with_one_name_the_failed_one_is_found():
    report = verify.gradcheck([subject(Raises, name="same"), subject(Cube, name="same")])
    assert report["same"].status == "errored"


def test_no_reports_are_red():
    assert not Reports()
    with pytest.raises(AssertionError, match="no reports"):
        Reports().require()


def test_nan_and_the_infinities_survive_strict_json(tmp_path):
    reports, path = verify.parity([subject(KeepsAField), "exp"]), tmp_path / "reports.json"
    reports[0]["exp"].details["extremes"] = [nan, inf, np.float32(-inf)]
    write_reports(reports, path)

    green, red = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert (green["schema"], green["schedule"], green["ok"]) == (1, "no-reset", True)
    assert [red[total] for total in ("passed", "failed", "errored")] == [1, 1, 0]
    assert red["provenance"]["actual_engine"] == "native"
    assert red["results"][0]["forward"]["max_rel"] == 0
    assert red["results"][0]["gradients"]["x0"]["max_abs"] == "Infinity"

    again = read_reports(path)
    assert again[1] == reports[1]
    assert again[1]["KeepsAField"].gradients["x0"].max_abs == inf
    assert isnan(again[0]["exp"].details["extremes"][0])
    assert again[0]["exp"].details["extremes"][1:] == [inf, -inf]


@HARNESSES
def test_every_harness_round_trips(name, tmp_path):
    report = first_report(name, [subject(Cube), subject(Raises)])
    write_reports(report, tmp_path / "report.json")
    assert read_reports(tmp_path / "report.json") == [report]


def test_the_verdict_is_never_taken_from_a_file(tmp_path):
    data = verify.gradcheck("exp").require().to_dict()
    del data["provenance"]
    (tmp_path / "edited.json").write_text(json.dumps([data]))
    assert not read_reports(tmp_path / "edited.json")


@pytest.mark.parametrize("text", ["", "[1]", "{", '[{"schema": 1}]', '[{"schema": 2}]'])
def test_a_file_that_holds_no_reports_is_named(tmp_path, text):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=r"bad\.json is not a list of reports"):
        read_reports(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((Cube(), samples), {}, "pass the class Cube"),
        (("exp", samples), {}, "Node subclass or a function"),
        ((Cube, [verify.Sample(1)]), {}, "samples is a function"),
        ((Cube, samples, "x**3"), {}, "twin is a function"),
        ((Cube, samples), {"outputs": 0}, "outputs must be a whole number"),
        ((Cube, samples), {"tolerance": "loose"}, "no tolerances for 'loose'"),
        ((Cube, samples), {"overrides": {"f32": {}}}, "no tolerances for 'f32'"),
        ((Cube, samples), {"overrides": {"float32": {"forward_atol": nan}}}, "a finite limit"),
    ],
)
def test_a_bad_subject_is_refused(arguments, options, words):
    with pytest.raises(ValueError, match=words):
        verify.subject(*arguments, **options)
