"""Launches whose last bits are fragile: long sums, sums that cancel, and formulas at extremes.

No tolerance would hold another implementation to these, so only the golden hashes use them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from graph.engines.dtypes import FLOAT64, INT64
from graph.engines.program import ARITIES, INTEGER_FORMULAS, single
from graph.verify.bits.operands import Case, Cases, Maker


def formulas(m: Maker) -> Cases:
    info = np.finfo(m.dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, info.max, np.inf]
    edges = np.array([*sizes, *np.negative(sizes), np.nan], m.dtype)
    pairs = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    ins = []
    for i in range(4):
        spreads = [m.uniform(-limit, limit, 100) for limit in (1, 4, 30, 800)]
        ins.append(np.concatenate([*spreads, m.any_bits(200), np.roll(pairs[i % 2], i // 2)]))
    for name, arity in ARITIES.items():
        program = single(name, m.dtype, (None,) * arity)
        yield Case("map", [m.blank(len(ins[0]))], ins[:arity], (program,), formula=name)
    ins = [np.append(m.integers(-9, 9, 40), m.integers(-(2**62), 2**62, 20)) for _ in range(4)]
    for name in sorted(INTEGER_FORMULAS) if m.dtype == FLOAT64 else ():
        program = single(name, INT64, (None,) * ARITIES[name])
        yield Case("map", [np.zeros(60, INT64)], ins[: ARITIES[name]], (program,), formula=name)


def long_products(m: Maker) -> Cases:
    """The micro-kernel, the kernels of few rows or columns, and more than one block of k."""
    for rows, k, n in [(1, 1100, 70), (3, 1100, 70), (70, 1100, 1), (20, 1100, 67)]:
        for b in (m.normal(k, n), m.normal(n, k).T):
            yield Case("matmul", [m.blank(rows, n)], [m.normal(rows, k), b], (None,))


def _cancelling(m: Maker, rows: int, n: int) -> np.ndarray:
    """Each row has huge terms that cancel, so that even a float32 result of a float64 sum shows
    which small terms were rounded beside them."""
    x = m.normal(rows, n)
    for row in x:
        places, huge = m.permutation(n)[:16], np.ldexp(m.normal(8), 40)
        row[places] = np.concatenate([huge, -huge])
    return x


def long_sums(m: Maker) -> Cases:
    for n in (47, 4700):
        x = _cancelling(m, 3, n)
        for view in (x[:, :, None], x.T.copy()[None]):
            yield Case("reduce", [m.blank(*view.shape[::2])], [view], (0, 3.0))
        for kind in (0, 1):
            yield Case("softmax_grad", [m.blank(3, n)], [x, np.full_like(x, 0.25)], (kind,))
        for view in (x[None], x.T.copy()[:, :, None]):
            yield Case("batch_stats", [m.blank(3), m.blank(3)], [view])
            ins = [view, m.normal(*view.shape), m.normal(3), m.normal(3), m.normal(3)]
            yield Case("batch_norm_grad", [m.blank(*view.shape), m.blank(3), m.blank(3)], ins)
    yield Case("sum_squares", [np.array(np.nan)], [m.normal(70001), m.normal(33)])
    for width in (1, 37, 2100):
        whole, some, rows = m.normal(2050), m.normal(40, width), np.sort(m.integers(0, 150, 40))
        tensors: list[Any] = [whole, None, some, rows, m.normal(5), None]
        yield Case("sum_row_squares", [np.array(np.nan)], tensors)


FAMILIES = [formulas, long_products, long_sums]
