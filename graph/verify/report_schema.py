"""The form of a report in a file. It is checked whole when read, so that no later use fails."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, NoReturn

from graph.verify.provenance import Provenance

SCHEMA = 1
MAX_DEPTH = 50
"""How deeply a result's details may nest. Copying or writing a report recurses into them."""
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")

Rule = Callable[[Any, str], Any]
"""Takes a part of the JSON and its place, and returns it in Python's types or raises ValueError."""


def _refuse(item: Any, place: str, expected: str) -> NoReturn:
    raise ValueError(f"{place} must be {expected}, not {reprlib.repr(item)}")


def _one_of(expected: str, *types: type) -> Rule:
    return lambda item, place: item if type(item) in types else _refuse(item, place, expected)


_text, _flag = _one_of("a string", str), _one_of("true or false", bool)


def _count(item: Any, place: str) -> int:
    if type(item) not in (int, float) or not 0 <= item < 2**63 or item % 1:
        _refuse(item, place, "a whole number from 0 to 2**63 - 1")
    return int(item)


def _fact(item: Any, place: str) -> str | int | None:
    return item if item is None or isinstance(item, str) else _count(item, place)


def _number(item: Any, place: str) -> float:
    whole = type(item) is int and item.bit_length() < 1024
    if not (whole or isinstance(item, float) or item in _NOT_FINITE):
        _refuse(item, place, "a number that fits float64")
    return float(item)


def _field_name(item: Any, place: str) -> str:
    known = [field.name for field in fields(Provenance)]
    return item if item in known else _refuse(item, place, "a field of the provenance")


def _optional(rule: Rule) -> Rule:
    return lambda item, place: None if item is None else rule(item, place)


def _list_of(rule: Rule) -> Rule:
    def check(item: Any, place: str) -> list[Any]:
        if not isinstance(item, list | tuple):
            _refuse(item, place, "a list")
        return [rule(part, f"{place}[{i}]") for i, part in enumerate(item)]

    return check


def _object(item: Any, place: str) -> Mapping[str, Any]:
    return item if isinstance(item, Mapping) else _refuse(item, place, "an object")


def _by_name(rule: Rule) -> Rule:
    return lambda item, place: {
        key: rule(part, f"{place}.{key}") for key, part in _object(item, place).items()
    }


def _record(*may_lack: str, **rules: Rule) -> Rule:
    """A key that is missing or misspelt could hide a failure, so both are refused."""

    def check(item: Any, place: str) -> dict[str, Any]:
        if missing := [key for key in rules if key not in (*_object(item, place), *may_lack)]:
            raise ValueError(f"{place} lacks {missing[0]!r}")
        if unknown := [key for key in item if key not in rules]:
            raise ValueError(f"{place} has the unknown key {reprlib.repr(unknown[0])}")
        return {key: rules[key](part, f"{place}.{key}") for key, part in item.items()}

    return check


def _any_json(item: Any, place: str, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"{place} is nested more than {MAX_DEPTH} deep")
    if isinstance(item, Mapping):
        return {key: _any_json(part, place, depth + 1) for key, part in item.items()}
    if isinstance(item, list):
        return [_any_json(part, place, depth + 1) for part in item]
    return float(item) if item in _NOT_FINITE else item


def _pair(item: Any, place: str) -> list[str]:
    names = _list_of(_text)(item, place)
    return names if len(names) == 2 else _refuse(item, place, "two names")


_ERRORS = {"max_abs": _number, "mean_abs": _number, "max_rel": _number}
_diff = _record(**_ERRORS, compared=_count, mismatches=_count, worst=_text)
_rows = _list_of(_record(tensor=_text, configs=_pair, transform=_text, **_ERRORS, passed=_flag))
_result = _record(
    "status",
    "second_derivatives",
    status=_text,
    op=_text,
    forward=_optional(_diff),
    gradients=_by_name(_diff),
    second_derivatives=_by_name(_diff),
    faults=_list_of(_text),
    error=_optional(_text),
    details=lambda item, place: _any_json(_object(item, place), place),
)
_provenance = _record(
    "fallbacks",
    "interpreted",
    "software",
    candidate=_text,
    requested_engine=_text,
    seed=_count,
    # The author of a function gave these, in whatever type they chose.
    **dict.fromkeys(("actual_engine", "device", "isa", "compute_capability", "threads"), _fact),
    dtype=_optional(_text),
    emulated=_flag,
    launches=_count,
    fallback_reason=_optional(_text),
    fallbacks=lambda item, place: tuple(_list_of(_text)(item, place)),
    interpreted=_flag,
    software=_flag,
)
_PARTS: dict[str, Rule] = {
    "harness": _text,
    "schedule": _optional(_text),
    "profile": _record(
        "strict",
        name=_text,
        family=_text,
        dtype=_text,
        requires=_list_of(_field_name),
        allows_emulation=_flag,
        strict=_flag,
    ),
    "provenance": _optional(_provenance),
    "results": _list_of(_result),
}


def checked(data: Any) -> dict[str, Any]:
    """The parts of a report that are read. Its verdict, its counts and any other key are not."""
    if (schema := _object(data, "a report").get("schema")) != SCHEMA or schema is True:
        raise ValueError(f"the report has schema {reprlib.repr(schema)}, and not {SCHEMA}")
    given = {key: part for key, part in data.items() if key in _PARTS}
    report = _record("provenance", **_PARTS)(given, "report")
    for i, result in enumerate(report["results"]):
        if report["harness"] in ("invariance", "accuracy") and "rows" in result["details"]:
            _rows(result["details"]["rows"], f"report.results[{i}].details.rows")
    return report
