"""The report that every harness gives, as a log and as strict JSON."""

from __future__ import annotations

import json
import math
import os
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from graph.verify.diff import Diff, merge
from graph.verify.provenance import Profile, Provenance
from graph.verify.report_schema import SCHEMA, checked

PASSED, FAILED, ERRORED = "passed", "failed", "errored"
GRADIENT_OF = "gradient of "
"""An output whose name starts with this is held to the limits of gradients."""
FAILURES = Exception, SystemExit
"""What a subject may raise. Its `sys.exit(0)` must not end the run as a success."""


@dataclass
class Result:
    """The outcome for one op, or for one named case."""

    op: str
    forward: Diff | None = None
    gradients: dict[str, Diff] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    """Failures that no diff shows."""
    error: str | None = None
    """What it raised."""
    details: dict[str, Any] = field(default_factory=dict)
    """Whatever else a harness has to say, in JSON's types."""
    second_derivatives: dict[str, Diff] = field(default_factory=dict)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update({"second_derivatives": {}} | fields)  # release 0.1 pickled none

    def add(self, diff: Diff, gradient: str | None = None) -> None:
        """Merges a diff into the forward's, or into that of the named input's gradient."""
        if gradient is None:
            self.forward = merge([self.forward or Diff(), diff])
        else:
            self.gradients[gradient] = merge([self.gradients.get(gradient, Diff()), diff])

    def raised(self, error: BaseException) -> None:
        """Keeps the first error, and its traceback among the details."""
        if self.error is None:
            self.error = describe(error)
            self.details["traceback"] = "".join(traceback.format_exception(error))

    @property
    def diffs(self) -> dict[str, Diff]:
        gradients = {GRADIENT_OF + name: diff for name, diff in self.gradients.items()}
        for name, diff in self.second_derivatives.items():
            gradients[f"second derivative for {name}"] = diff
        return gradients if self.forward is None else {"forward": self.forward, **gradients}

    @property
    def problems(self) -> list[str]:
        if self.error is not None:
            return [self.error]
        found = [f"{name}: {diff.worst}" for name, diff in self.diffs.items() if not diff.ok]
        found += self.faults
        if not found and not any(diff.compared for diff in self.diffs.values()):
            return ["no finite value was compared"]
        return found

    @property
    def status(self) -> str:
        return ERRORED if self.error is not None else FAILED if self.problems else PASSED

    def line(self, context: str) -> str:
        words = ["PASS" if self.status == PASSED else "FAIL", context, self.op]
        if self.forward is not None:
            words.append(f"forward={self.forward.max_abs:.2g}")
        if self.gradients:
            words.append(f"gradients={merge(self.gradients.values()).max_abs:.2g}")
        if self.second_derivatives:
            words.append(f"second={merge(self.second_derivatives.values()).max_abs:.2g}")
        if note := self.details.get("note"):
            words.append(f"({note})")
        unseen = [name for name, diff in self.diffs.items() if not diff.compared]
        if unseen and self.status == PASSED:
            words.append(f"(no finite value was compared for: {', '.join(unseen)})")
        line = " ".join(words) + "".join(f" | {problem}" for problem in self.problems)
        return " ".join(line.splitlines())


def add_note(result: Result, note: str) -> None:
    """Adds to what the result's line says, such as what could not be checked."""
    earlier = result.details.get("note", "")
    if note not in earlier:
        result.details["note"] = f"{earlier}; {note}" if earlier else note


def attempt(op: str, check: Callable[[Result], object]) -> Result:
    """Has `check` fill in a result. If it raises the result is errored, and the run goes on."""
    result = Result(op)
    try:
        check(result)
    except FAILURES as error:
        result.raised(error)
    return result


def describe(error: BaseException) -> str:
    return " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


@dataclass
class Report:
    """One harness on one candidate, under one schedule. It is true only if `ok`."""

    harness: str
    profile: Profile
    provenance: Provenance | None
    results: list[Result]
    schedule: str | None = None

    def __getitem__(self, op: str) -> Result:
        """If several share the name, as lambdas do, one that did not pass comes first."""
        if not (named := [result for result in self.results if result.op == op]):
            raise KeyError(op)
        return min(reversed(named), key=lambda result: result.status == PASSED)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def passed(self) -> int:
        return sum(result.status == PASSED for result in self.results)

    @property
    def failed(self) -> int:
        return sum(result.status == FAILED for result in self.results)

    @property
    def errored(self) -> int:
        return sum(result.status == ERRORED for result in self.results)

    @property
    def problems(self) -> list[str]:
        """What is wrong with the run as a whole."""
        found = self.profile.problems(self.provenance)
        return found if self.results else [*found, "nothing was checked"]

    @property
    def ok(self) -> bool:
        return not self.problems and self.passed == len(self.results)

    def require(self) -> Self:
        """Raises AssertionError, with every failure, unless the report is `ok`."""
        if not self.ok:
            raise AssertionError(self.log(failures_only=True))
        return self

    def log(self, failures_only: bool = False) -> str:
        """One line an op, then the totals."""
        context = self.harness + (f"[{self.schedule}]" if self.schedule else "")
        shown = [it for it in self.results if not failures_only or it.status != PASSED]
        seen = asdict(self.provenance) if self.provenance else {}
        facts = " ".join(f"{key}={fact}" for key, fact in seen.items() if fact or key == "seed")
        verdict = (
            f"{'GREEN' if self.ok else 'RED'} {context}: {self.passed} passed, "
            f"{self.failed} failed, {self.errored} errored; profile={self.profile.name} {facts}"
        )
        return "\n".join([*(it.line(context) for it in shown), verdict, *self.problems])

    __str__ = log

    def to_dict(self) -> dict[str, Any]:
        """In strict JSON's types: NaN and the infinities become the strings that `float` reads."""
        return _encode(
            {
                "schema": SCHEMA,
                "harness": self.harness,
                "schedule": self.schedule,
                "ok": self.ok,
                "passed": self.passed,
                "failed": self.failed,
                "errored": self.errored,
                "problems": self.problems,
                "profile": asdict(self.profile),
                "provenance": self.provenance and asdict(self.provenance),
                "results": [{"status": it.status, **asdict(it)} for it in self.results],
            }
        )

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> Report:
        """The verdict is worked out again, and never taken from the file."""
        data = checked(data)
        results = [
            Result(
                it["op"],
                it["forward"] and Diff(**it["forward"]),
                _diffs(it["gradients"]),
                it["faults"],
                it["error"],
                it["details"],
                _diffs(it.get("second_derivatives", {})),  # earlier files have none
            )
            for it in data["results"]
        ]
        profile = Profile(**{**data["profile"], "requires": tuple(data["profile"]["requires"])})
        seen = Provenance(**data["provenance"]) if data.get("provenance") else None
        return Report(data["harness"], profile, seen, results, data["schedule"])


class Reports(list[Report]):
    """Unlike a plain list, it is true only if it has reports and all are `ok`."""

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(report.log() for report in self)

    @property
    def ok(self) -> bool:
        return len(self) > 0 and all(self)

    def require(self) -> Self:
        if not self.ok:
            failures = [report.log(failures_only=True) for report in self if not report]
            raise AssertionError("\n".join(failures) or "there are no reports")
        return self


def write_reports(reports: Report | Iterable[Report], path: str | os.PathLike[str]) -> None:
    """Writes a JSON list, of one report too."""
    listed = [reports] if isinstance(reports, Report) else reports
    text = json.dumps([report.to_dict() for report in listed], indent=1, allow_nan=False)
    Path(path).write_text(text + "\n")


def read_reports(path: str | os.PathLike[str]) -> Reports:
    """Raises ValueError, with the place, for a file that is not whole and well formed."""
    try:
        listed = json.loads(Path(path).read_bytes())
        if not isinstance(listed, list):
            raise ValueError("the JSON is not a list")
        return Reports(map(Report.from_dict, listed))
    except RecursionError:
        raise ValueError(f"{path} is not a list of reports: it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{path} is not a list of reports: {error}") from error


def _diffs(encoded: Mapping[str, Any]) -> dict[str, Diff]:
    return {name: Diff(**diff) for name, diff in encoded.items()}


def _encode(item: Any) -> Any:
    if isinstance(item, np.generic | np.ndarray):
        item = item.tolist()
    if isinstance(item, dict):
        return {key: _encode(part) for key, part in item.items()}
    if isinstance(item, list | tuple):
        return [_encode(part) for part in item]
    if isinstance(item, float) and not math.isfinite(item):
        return json.dumps(item)
    return item
