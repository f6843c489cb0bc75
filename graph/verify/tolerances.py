"""The tolerances of every harness, by dtype and by kind of op.

A NaN or an infinity on one side alone is an infinite error. Where a path is compared with itself,
the bits must be the same in every dtype.

In bfloat16 the harness sees for itself whether forward saved a rounded value, and assumes so for
PyTorch code and for a function of a batch. "The largest" is the largest magnitude in the expected
array, or for a gradient of fewer than 8 elements, in any of the gradients.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from math import inf
from typing import Any, NamedTuple, Self

import numpy as np

from graph.core.registry import Record


class _Pair(NamedTuple):
    atol: float
    rtol: float


class Tolerance(_Pair):
    """A value passes if `|got - want| <= atol + rtol * |want| + of_largest * max |want|`. It
    unpacks as `(atol, rtol)`."""

    of_largest: float = 0.0

    def __new__(cls, atol: float, rtol: float, of_largest: float = 0.0) -> Self:
        tolerance = super().__new__(cls, atol, rtol)
        tolerance.of_largest = of_largest
        return tolerance

    def _replace(self, **changes: float) -> Self:  # type: ignore[override]
        return type(self)(**{**self._asdict(), "of_largest": self.of_largest, **changes})

    __replace__ = _replace

    def over(self, *wanted: Any) -> Tolerance:
        """With the last term worked out from these arrays, and added to `atol`."""
        if not self.of_largest:
            return self
        return Tolerance(self.atol + self.of_largest * largest(*wanted), self.rtol)


def largest(*arrays: Any) -> float:
    """The largest finite magnitude, or zero."""
    wide = [np.asarray(x, np.float64) for x in arrays]
    return max([float(np.abs(x[np.isfinite(x)]).max(initial=0)) for x in wide], default=0.0)


@dataclass(frozen=True)
class Limits:
    """One row of the table."""

    forward_atol: float
    forward_rtol: float
    gradient_atol: float
    gradient_rtol: float
    forward_of_largest: float = 0.0
    gradient_of_largest: float = 0.0

    @property
    def forward(self) -> Tolerance:
        return Tolerance(self.forward_atol, self.forward_rtol, self.forward_of_largest)

    @property
    def gradient(self) -> Tolerance:
        return Tolerance(self.gradient_atol, self.gradient_rtol, self.gradient_of_largest)


FINITE_DIFFERENCES = "finite differences"
ROUNDED_SAVES = "bfloat16, with rounded saves"
"""For an op whose backward reads a value that its forward rounded, such as its result."""
UNROUNDED_INPUTS = "bfloat16, from wider inputs"
"""For a function of a batch that rounds its own inputs, so that its reference sees others."""
U = 2.0**-8
"""The unit roundoff of bfloat16: the largest relative error of one rounding."""
SAVED_FACTORS = 3
"""The highest power of a rounded result that is in a gradient, as in that of `rsqrt`."""

# By dtype, then by kind: one op that sums few terms, one that sums many, or a network of them.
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
    # These two are 2, 4 and 8 times the format's epsilon, doubled for gradients.
    "float16": {
        "elementwise": Limits(2**-9, 2**-9, 2**-8, 2**-8),
        "accumulating": Limits(2**-8, 2**-8, 2**-7, 2**-7),
        "model": Limits(2**-7, 2**-7, 2**-6, 2**-6),
    },
    UNROUNDED_INPUTS: {
        "elementwise": Limits(2**-6, 2**-6, 2**-5, 2**-5),
        "accumulating": Limits(2**-5, 2**-5, 2**-4, 2**-4),
        "model": Limits(2**-4, 2**-4, 2**-3, 2**-3),
    },
    # In float64, but limited by the differences' own truncation and rounding.
    FINITE_DIFFERENCES: dict.fromkeys(
        ("elementwise", "accumulating", "model"), Limits(0, 0, 1e-7, 1e-5)
    ),
}


def _bfloat16(kind: str, rounded_saves: bool) -> Limits:
    """An op computes in float32 and rounds once, so its row is float32's and one `U` more. Each
    rounded factor in a gradient adds another, and where terms cancel, as in 1 - y, their errors
    stay. A model's errors have no useful bound, so its shares are measured: each is twice the most
    that the workloads of invariance show over 20 seeds, raised to a power of two."""
    row = TOLERANCES["float32"][kind]
    row = replace(row, forward_rtol=row.forward_rtol + U, gradient_rtol=row.gradient_rtol + U)
    if kind == "model":
        return replace(row, forward_of_largest=8 * U, gradient_of_largest=16 * U)
    if rounded_saves:
        rtol = row.gradient_rtol + SAVED_FACTORS * U
        return replace(row, gradient_rtol=rtol, gradient_of_largest=4 * U)
    return row


TOLERANCES["bfloat16"] = {kind: _bfloat16(kind, False) for kind in TOLERANCES["float32"]}
TOLERANCES[ROUNDED_SAVES] = {kind: _bfloat16(kind, True) for kind in TOLERANCES["float32"]}


def limits(dtype: str, kind: str) -> Limits:
    if dtype not in TOLERANCES:
        raise ValueError(f"no tolerances for {dtype!r}: choose from {', '.join(TOLERANCES)}")
    if kind not in TOLERANCES[dtype]:
        raise ValueError(f"no tolerances for {kind!r}: choose from {', '.join(TOLERANCES[dtype])}")
    return TOLERANCES[dtype][kind]


def limits_of(record: Record, dtype: str, rounded_saves: bool = False) -> Limits:
    """The op's row, with its own overrides."""
    row = limits(ROUNDED_SAVES if rounded_saves else dtype, record.tolerance)
    return replace(row, **record.overrides.get(dtype, {}))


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
