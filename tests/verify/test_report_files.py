"""A file of reports is either refused when it is read, or works in every way afterwards."""

import copy
import json
from functools import partial
from pathlib import Path

import pytest
from support.mutations import assert_loads_or_refuses, mutations, replacements

from graph.verify import ForwardInvarianceReport, read_reports, write_reports
from graph.verify.diff import merge

RELEASED = Path(__file__).with_name("data") / "schema-1.json"
"""Written by release 0.1.0: one report of each kind, with failures and errors among them."""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "reports.json"


@pytest.fixture
def document():
    """One report, with something in every field."""
    (report,) = [it for it in json.loads(RELEASED.read_bytes()) if it["harness"] == "accuracy"]
    (result,) = report["results"]
    result["gradients"] = result["second_derivatives"] = {"x": result["forward"]}
    result["faults"], report["profile"]["requires"] = ["a fault"], ["isa"]
    result["details"]["note"] = "a note"
    return json.loads(json.dumps([report]))


def test_a_file_of_the_first_release_opens_whole():
    written = json.loads(RELEASED.read_bytes())
    again = [report.to_dict() for report in read_reports(RELEASED)]
    for result in [result for report in again for result in report["results"]]:
        assert result.pop("second_derivatives") == {}
    for report in again:
        assert report["profile"].pop("strict") is False
        if seen := report["provenance"]:
            added = [seen.pop(key) for key in ("fallbacks", "interpreted", "software")]
            assert added == [[], False, False]
    assert again == written
    statuses = {result["status"] for report in written for result in report["results"]}
    assert statuses == {"passed", "failed", "errored"}


def use_in_every_way(path, data):
    path.write_bytes(data)
    reports = read_reports(path)
    try:
        for report in reports:
            assert report.passed + report.failed + report.errored == len(report.results)
            assert ("GREEN" if report else "RED") in report.log(failures_only=True)
            for result in report.results:
                assert report[result.op].op == result.op
                assert merge(result.diffs.values()).at("here").ok or result.problems
            if report.harness in ("invariance", "accuracy"):
                assert all(row.configs for row in ForwardInvarianceReport(report, None).rows)
        if not reports:
            with pytest.raises(AssertionError):
                reports.require()
        repr(reports)
        write_reports(copy.deepcopy(reports), path)
        assert str(read_reports(path)) == str(reports)
    except Exception as error:
        raise AssertionError("a report that was read does not work") from error


def fuzz(path, inputs):
    read = partial(use_in_every_way, path)
    loaded, refused = assert_loads_or_refuses(read, inputs, ValueError, f"{path} is not a list")
    assert loaded > 20 and refused > 20


@pytest.mark.slow
def test_each_wrong_type_at_each_place(path, document):
    fuzz(path, replacements(document))


def test_random_damage(path, document):
    fuzz(path, mutations(document, seed=0, count=500))


def test_a_file_that_is_cut_short_anywhere_is_refused(path, document):
    data = json.dumps(document).encode()
    for end in range(0, len(data), 7):
        path.write_bytes(data[:end])
        with pytest.raises(ValueError, match="is not a list of reports"):
            read_reports(path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda it: it.update(details=None), r"results\[0\].details must be an object, not None"),
        (lambda it: it.update(faults="bad"), "faults must be a list, not 'bad'"),
        (lambda it: it.update(forward=0), "forward must be an object, not 0"),
        (lambda it: it.update(fault=["bad"]), "has the unknown key 'fault'"),
        (lambda it: it["forward"].pop("mismatches"), "forward lacks 'mismatches'"),
        (lambda it: it["forward"].update(compared=-1), "compared must be a whole number from 0"),
        (lambda it: it["forward"].update(max_abs=10**400), "max_abs must be a number that fits"),
        (lambda it: it["details"].update(a=json.loads("[" * 99 + "]" * 99)), "more than 50 deep"),
    ],
)
def test_the_error_names_the_place(path, document, change, words):
    change(document[0]["results"][0])
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=words):
        read_reports(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_as_editors_and_other_tools_save_it(path, encoding):
    document = json.loads(RELEASED.read_bytes(), parse_int=float)
    document[0]["commit"] = "née"
    text = json.dumps(document, indent="\t", sort_keys=True, ensure_ascii=False)
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert str(read_reports(path)) == str(read_reports(RELEASED))
