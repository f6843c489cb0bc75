"""The tolerances of every harness, by dtype and by kind of op."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from math import inf
from typing import NamedTuple

from graph.core.registry import Record


class Tolerance(NamedTuple):
    """A value passes if `|got - want| <= atol + rtol * |want|`."""

    atol: float
    rtol: float


@dataclass(frozen=True)
class Limits:
    """One row of the table."""

    forward_atol: float
    forward_rtol: float
    gradient_atol: float
    gradient_rtol: float

    @property
    def forward(self) -> Tolerance:
        return Tolerance(self.forward_atol, self.forward_rtol)

    @property
    def gradient(self) -> Tolerance:
        return Tolerance(self.gradient_atol, self.gradient_rtol)


FINITE_DIFFERENCES = "finite differences"

# By dtype, then by kind: one op that sums few terms, one that sums many, or a network of them.
# The 16-bit rows are 2, 4 and 8 times the format's epsilon, doubled for gradients.
TOLERANCES: dict[str, dict[str, Limits]] = {
    "float64": {
        "elementwise": Limits(1e-13, 1e-12, 1e-13, 1e-11),
        "accumulating": Limits(1e-12, 1e-12, 1e-12, 1e-10),
        "model": Limits(1e-11, 1e-11, 1e-11, 1e-10),
    },
    "float32": {
        "elementwise": Limits(1e-6, 1e-5, 1e-6, 1e-4),
        "accumulating": Limits(1e-6, 1e-5, 1e-6, 1e-3),
        "model": Limits(2e-5, 1e-4, 2e-5, 1e-3),
    },
    "float16": {
        "elementwise": Limits(2**-9, 2**-9, 2**-8, 2**-8),
        "accumulating": Limits(2**-8, 2**-8, 2**-7, 2**-7),
        "model": Limits(2**-7, 2**-7, 2**-6, 2**-6),
    },
    "bfloat16": {
        "elementwise": Limits(2**-6, 2**-6, 2**-5, 2**-5),
        "accumulating": Limits(2**-5, 2**-5, 2**-4, 2**-4),
        "model": Limits(2**-4, 2**-4, 2**-3, 2**-3),
    },
    # In float64, but limited by the differences' own truncation and rounding.
    FINITE_DIFFERENCES: dict.fromkeys(
        ("elementwise", "accumulating", "model"), Limits(0, 0, 1e-7, 1e-5)
    ),
}


def limits(dtype: str, kind: str) -> Limits:
    if dtype not in TOLERANCES:
        raise ValueError(f"no tolerances for {dtype!r}: choose from {', '.join(TOLERANCES)}")
    if kind not in TOLERANCES[dtype]:
        raise ValueError(f"no tolerances for {kind!r}: choose from {', '.join(TOLERANCES[dtype])}")
    return TOLERANCES[dtype][kind]


def limits_of(record: Record, dtype: str) -> Limits:
    """The op's row, with its own overrides."""
    return replace(limits(dtype, record.tolerance), **record.overrides.get(dtype, {}))


def check_limits(record: Record) -> None:
    """Raises for a misspelt override, which would otherwise be ignored."""
    known = [field.name for field in fields(Limits)]
    for dtype in ("float32", *record.overrides):
        limits(dtype, record.tolerance)
        for name, limit in record.overrides.get(dtype, {}).items():
            if name not in known or not 0 <= limit < inf:
                raise ValueError(
                    f"{record.name}: cannot override {name!r} with {limit!r}: "
                    f"give a finite limit for one of {', '.join(known)}"
                )
