"""Launches of the row kernels on zeros of both signs, infinities and NaNs, and at sizes that cross
the edges of lanes and chunks."""

from __future__ import annotations

from itertools import product

import numpy as np

from graph.verify.bits.operands import Case, Cases, Maker


def _special_rows(m: Maker, n: int) -> np.ndarray:
    x = 30 * m.normal(9, n)
    x[0], x[1], x[2], x[3] = -0.0, np.copysign(0, x[1]), -np.inf, -np.abs(x[3])
    x[3, ::7], x[4, -1], x[5, n // 2], x[6, 0] = np.copysign(0, x[7, ::7]), np.nan, np.inf, -np.inf
    x[7] *= np.finfo(m.dtype).tiny / 64
    return x


def row_edges(m: Maker) -> Cases:
    for n in (1, 11, 27, 531):
        x, g = _special_rows(m, n), m.normal(9, n)
        g[0] = -0.0
        for kind in range(3):
            yield Case("reduce", [m.blank(9, 1)], [x[..., None]], (kind, 1.0))
            yield Case("reduce", [m.blank(1, 9)], [x.T.copy()[None]], (kind, 1.0))
            y = m.blank(9) if kind == 2 else m.blank(9, n)
            ins = [m.normal(9), x] if kind == 2 else [g, y]
            grad = Case("softmax_grad", [m.blank(9, n)], ins, (kind,))
            yield Case("softmax", [y], [x], (kind,), then=grad)
        ins = [x, m.integers(-1, n, 9), m.blank(9, 2), m.integers(0, 1), m.normal(9)]
        grad = Case("cross_entropy_grad", [m.blank(9, n)], ins, (-1, 0))
        yield Case("cross_entropy", [m.blank(9), *ins[2:4]], ins[:2], (-1, 0), then=grad)
        for center in (0, 1):
            stats, outs = m.blank(9, 2), [m.blank(9, n), m.blank(n), m.blank(n)]
            grad = Case("norm_grad", outs, [g, x, None, stats, None], (center,))
            yield Case("norm", [m.blank(9, n), stats], [x, None, None], (1e-5, center), then=grad)
        yield from _batch_norm(m, x[None], g[None])
        yield Case("cumulate", [m.blank(9, n, 1)], [x[..., None], None], (0, 0))
        cut = x[:, : 1 << n.bit_length() - 1].copy()
        yield Case("hadamard", [m.blank(*cut.shape)], [cut], (0.3,))
    for outer, inner in product((3, 140), (4, 24, 48)):
        yield from _batch_norm(m, m.normal(outer, 2, inner), m.normal(outer, 2, inner))


def _batch_norm(m: Maker, x: np.ndarray, g: np.ndarray) -> Cases:
    c = x.shape[1]
    mean, outs = m.blank(c), [m.blank(*x.shape), m.blank(c), m.blank(c)]
    grad = Case("batch_norm_grad", outs, [g, x, mean, m.normal(c), m.normal(c)])
    yield Case("batch_stats", [mean, m.blank(c)], [x], then=grad)
