"""Reductions, prefix scans and sorts along the middle axis of (outer, n, inner)."""

from __future__ import annotations

from typing import Any

import numpy as np

from graph.engines.dtypes import FLOAT32, FLOAT64, INT64, widened
from graph.engines.gpu.lowering import ceil_div, power_of_two
from graph.engines.modes import CumulateKind, ReduceKind
from graph.engines.tensor import Tensor
from graph.engines.wgpu.lowering import Lowering, strided
from graph.engines.wgpu.shader import TYPES

_RADIX = 16  # values that a thread of a reduction folds
_SCAN_STEPS = 4096  # of a line in one grid
_SORT_TILE = 64  # elements that are sorted by counting, before any merge

_FOLDS = {ReduceKind.SUM: "add", ReduceKind.MAX: "maximum", ReduceKind.MIN: "minimum"}
_FLOAT_IDENTITIES = {ReduceKind.SUM: -0.0, ReduceKind.MAX: -np.inf, ReduceKind.MIN: np.inf}
_INTEGER_IDENTITIES = {ReduceKind.SUM: 0, ReduceKind.MAX: -(2**63), ReduceKind.MIN: 2**63 - 1}


def reduce(to: Lowering, out: Tensor, x: Tensor, kind: int, divisor: float) -> None:
    """By halves, as on the CPU. Each grid leaves a sixteenth of the values."""
    dtype, (outer, n, inner) = widened(x.dtype), x.shape
    t, number = TYPES[dtype.name], float if dtype == FLOAT32 else dtype.type
    identity = (_INTEGER_IDENTITIES if dtype == INT64 else _FLOAT_IDENTITIES)[kind]
    if not n and kind == ReduceKind.SUM:
        identity = 0
    divides = kind == ReduceKind.SUM and divisor != 1
    partials = power_of_two(n)
    while True:
        partials = max(partials // _RADIX, 1)
        last = partials == 1
        folded = out if last else to.scratch((outer, partials, inner), dtype)
        to.threads(
            "reduce",
            folded.size,
            **strided(x=x),
            out=folded,
            shape=(outer, partials, inner),
            n=x.shape[1],
            identity=number(identity),
            divisor=number(divisor),
            FOLD=f"formula_{_FOLDS[kind]}_{t}",
            DIVIDED=f"formula_divide_{t}(total, args.divisor)" if last and divides else "total",
        )
        if last:
            return
        x = folded


def cumulate(
    to: Lowering, out: Tensor, x: Tensor, weights: Tensor | None, kind: int, reverse: bool
) -> None:
    outer, n, inner = x.shape
    wide = INT64 if x.dtype == INT64 else FLOAT64
    stored, carried = TYPES[x.dtype.name], TYPES[wide.name]
    casts = [f"cast_{stored}_to_{carried}", f"cast_{carried}_to_{stored}"]
    if reverse:
        out, x, weights = out.flipped(1), x.flipped(1), weights and weights.flipped(1)
    carries = to.scratch((outer, inner), wide)
    for first in range(0, n, _SCAN_STEPS):
        to.threads(
            "cumulate",
            outer * inner,
            **strided(out=out, x=x, weights=weights),
            carries=carries,
            inner=inner,
            first=first,
            stop=min(first + _SCAN_STEPS, n),
            **dict(zip(("WIDEN", "NARROW"), casts if x.dtype != wide else ("", ""))),
            STEP=f"formula_{'multiply' if kind == CumulateKind.PRODUCT else 'add'}_{carried}",
            WEIGHTED=f"formula_multiply_{carried}(carry, cumulate_weight(line, j))"
            if weights
            else "carry",
        )


def sort_by(to: Lowering, indices: Tensor, x: Tensor, key: str, **arguments: Any) -> None:
    """A stable merge sort of positions. `key` is a WGSL function from an element of x to an
    unsigned I64."""
    arguments |= {**strided(x=x), "shape": x.shape, "KEY": key}
    merges = max(ceil_div(x.shape[1], _SORT_TILE) - 1, 0).bit_length()
    spare = [to.scratch(x.shape, INT64) for _ in range(min(merges, 2))]
    runs = None
    for level in range(merges + 1):
        out = indices if level == merges else spare[level % 2]
        width = _SORT_TILE << max(level - 1, 0)
        function = "merge_runs" if level else "sort_tiles"
        to.threads(
            function, x.size, **arguments, out=out, kept=out.shape[1], runs=runs, width=width
        )
        runs = out


def sort(to: Lowering, indices: Tensor, x: Tensor, descending: bool, nan_first: bool) -> None:
    key = f"sort_key_{TYPES[x.dtype.name]}"
    sort_by(to, indices, x, key, descending=descending, nan_first=nan_first)


LOWERINGS = [reduce, cumulate, sort]
