"""The comparison of two arrays that every harness uses."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import numpy as np

from graph.engines.dtypes import is_narrow, kind_of
from graph.verify.tolerances import Tolerance

BITWISE = None
"""In place of a tolerance: the very same bits, except that any two NaNs match."""


@dataclass(frozen=True)
class Diff:
    """A NaN or an infinity on one side alone is an error of +Inf."""

    max_abs: float = 0.0
    mean_abs: float = 0.0
    max_rel: float = 0.0
    compared: int = 0
    """How many values of the reference were finite."""
    mismatches: int = 0
    worst: str = ""
    """A description of the largest mismatch."""

    @property
    def ok(self) -> bool:
        return self.mismatches == 0

    def at(self, place: str) -> Diff:
        """A copy with `place` in front of `worst`."""
        return replace(self, worst=f"{place}: {self.worst}") if self.worst else self


def compare(got: Any, want: Any, tolerance: Tolerance | None, *, equal_nan: bool = True) -> Diff:
    """Integers and bools must be equal, whatever the tolerance. Shapes must be too."""
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape:
        return mismatch(f"shape {got.shape}, expected {want.shape}")
    if kind_of(got.dtype) != kind_of(want.dtype) or (
        tolerance is BITWISE and got.dtype != want.dtype
    ):
        return mismatch(f"dtype {got.dtype}, expected {want.dtype}")
    if got.size == 0:
        return Diff()
    if equal_nan and got.dtype == want.dtype and got.tobytes() == want.tobytes():
        return Diff(compared=int(np.count_nonzero(np.isfinite(want))))

    shape, got, want = want.shape, got.ravel(), want.ravel()
    ours, theirs = got.astype(np.float64), want.astype(np.float64)
    same = got == want
    if equal_nan:
        same |= np.isnan(ours) & np.isnan(theirs)
    finite = np.isfinite(theirs)
    # An infinite reference must not scale the tolerance, or every value would pass.
    scale = np.where(finite, np.abs(theirs), 1.0)
    with np.errstate(all="ignore"):
        error = np.where(same, 0.0, np.where(finite & np.isfinite(ours), abs(ours - theirs), inf))
        relative = np.where(error == 0, 0.0, error / scale)
        mean = float(error.mean())
    if kind_of(want.dtype) != "f":
        bad = ~same
    elif tolerance is BITWISE:
        bad = ~same | ((theirs == 0) & (np.signbit(ours) != np.signbit(theirs)))
    else:
        bad = error > tolerance.over(theirs).atol + tolerance.rtol * scale

    worst = ""
    if bad.any():
        index = int(np.argmax(np.where(bad, error, -1.0)))
        where = [int(i) for i in np.unravel_index(index, shape)]
        worst = f"{got[index]!s} at {where}, expected {want[index]!s}"
        if tolerance is BITWISE and is_narrow(want.dtype):
            worst += " (bits {:#06x} and {:#06x})".format(
                *[x.view("u2")[index] for x in (got, want)]
            )
    return Diff(
        float(error.max()), mean, float(relative.max()), int(finite.sum()), int(bad.sum()), worst
    )


def mismatch(what: str) -> Diff:
    """A difference that no number measures, such as a wrong shape."""
    return Diff(inf, inf, inf, 0, 1, what)


def merge(diffs: Iterable[Diff]) -> Diff:
    """The diff that the concatenated arrays would have had."""
    diffs = list(diffs)
    compared = sum(diff.compared for diff in diffs)
    total = sum(diff.mean_abs * max(diff.compared, 1) for diff in diffs)
    failed = [diff for diff in diffs if not diff.ok]
    return Diff(
        max((diff.max_abs for diff in diffs), default=0.0),
        total / max(compared, 1),
        max((diff.max_rel for diff in diffs), default=0.0),
        compared,
        sum(diff.mismatches for diff in diffs),
        max(failed, key=lambda diff: diff.max_abs).worst if failed else "",
    )
