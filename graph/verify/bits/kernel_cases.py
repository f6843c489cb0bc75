"""Launches of the kernels, at sizes that cross the edges of warps, tiles, spans and chunks.

The tests also hold every engine to the NumPy one on these. To change one changes a golden hash.
"""

from __future__ import annotations

from itertools import cycle, product

import numpy as np

from graph.engines import _kernels
from graph.engines.dtypes import BOOL, DTYPE_NAMES, INT64, named
from graph.engines.program import ARITIES, Program, single
from graph.verify.bits.operands import Case, Cases, Family, Maker
from graph.verify.bits.tile_cases import attentions, convolutions, poolings, recurrences


def maps(m: Maker) -> Cases:
    for shape in [(), (0, 3), (1,), (1031,), (3, 5, 7), (2, 1, 2, 1, 2, 3, 2, 3)]:
        x, y = m.normal(*shape[::-1]).T, m.normal(*shape[-1:])
        yield Case("map", [m.blank(*shape)], [x, y], (single("subtract", m.dtype, (None, None)),))
    x = m.normal(9, 40)
    steps = ("multiply", (0, 2)), ("tanh", (3,)), ("less", (4, 1))
    outs = [x, np.zeros((9, 40), bool), m.blank(9, 50)[:, 3:43]]
    yield Case(
        "map", outs, [x, m.normal(18, 1)[::-2]], (Program(m.dtype, 2, (0.5,), steps, (4, 5, 3)),)
    )
    edges = np.array([np.nan, np.inf, -1e30, -2.5, 0, 1e-40, 7], m.dtype)
    for source, to in product(
        [edges, m.integers(-3, 3, 9), m.normal(9) > 0], map(named, DTYPE_NAMES)
    ):
        for dtype in (m.dtype, INT64):
            yield Case("map", [np.ones(len(source), to)], [source], (single(None, dtype, (None,)),))
    for name in _kernels.FORMULAS:
        ins = [m.uniform(0.1, 0.9, 21) for _ in range(4)]
        program = Program(m.dtype, 4, (), ((name, (0, 1, 2, 3)[: ARITIES[name]]),), (4,))
        yield Case("map", [m.blank(21)], ins, (program,))
    for name in _kernels.INTEGER_FORMULAS:
        ins = [m.integers(-4, 5, 21) for _ in range(ARITIES[name])]
        yield Case("map", [m.integers(0, 1, 21)], ins, (single(name, INT64, (None,) * len(ins)),))
    yield Case("arange", [m.integers(0, 1, 300)], [], (7, -3))


def matmuls(m: Maker) -> Cases:
    for rows, k, n in [(1, 1, 1), (0, 3, 2), (3, 0, 2), (5, 37, 33), (70, 17, 40), (130, 35, 129)]:
        for a, b in product(
            [m.normal(rows, k), m.normal(k, rows).T], [m.normal(k, n), m.normal(n, k).T]
        ):
            yield Case("matmul", [m.blank(rows, n)], [a, b], (None,))
    a, b = m.normal(2, 1, 5, 12)[..., ::-2], m.normal(3, 6, 4)
    yield Case("matmul", [m.blank(2, 3, 5, 9)[..., 1:5]], [a, b], (None,))
    bias_relu = Program(m.dtype, 2, (), (("add", (0, 1)), ("relu", (2,))), (3, 2))
    for rows, n in [(3, 5), (40, 70), (131, 67)]:
        ins = [m.normal(2, rows, 9), m.normal(9, n), m.normal(n)]
        yield Case("matmul", [m.blank(2, rows, n), m.blank(2, rows, n)], ins, (bias_relu,))
    yield Case("matmul", [m.blank(2, 131, 67), np.zeros((2, 131, 67), BOOL)], ins, (bias_relu,))
    for rows, k, n in [(3, 0, 2), (1, 70, 130), (3, 37, 33), (70, 17, 40)]:
        for b in m.normal(k, n), m.normal(n, k).T:
            yield Case("matmul_accumulate", [m.normal(rows, n)], [m.normal(k, rows).T, b], ())


def reductions(m: Maker) -> Cases:
    for shape, kind in product(
        [(3, 1, 1), (2, 45, 3), (2, 1100, 35), (9, 2100, 1), (0, 2, 2)], range(3)
    ):
        x = m.normal(*shape)
        x[1:2, -1:, :1] = np.nan
        for view in (x, np.asfortranarray(x)):
            yield Case("reduce", [m.blank(*shape[::2])], [view], (kind, 3.0))
        if m.dtype.itemsize == 8:
            yield Case(
                "reduce",
                [m.integers(0, 1, *shape[::2])],
                [m.integers(-99, 99, *shape)],
                (kind, 1.0),
            )
    yield Case("reduce", [m.blank(2, 5)], [m.normal(2, 0, 5)], (0, 1.0))


ROWS = [(0, 4), (2, 1), (3, 33), (3, 700), (2, 2100)]


def softmaxes(m: Maker) -> Cases:
    for (rows, n), kind in product(ROWS, range(3)):
        x, out = m.normal(rows, n), (rows,) if kind == 2 else (rows, n)
        x[:1, 1::2] = -np.inf
        y, g = m.blank(*out), m.normal(*out)
        grad = Case(
            "softmax_grad",
            [m.blank(rows, n) if kind == 2 else g],
            [g, x if kind == 2 else y],
            (kind,),
        )
        yield Case("softmax", [y], [x], (kind,), then=grad)
    x = np.array([[-np.inf, -np.inf], [-np.inf, 1], [np.inf, 0], [np.nan, 1]], m.dtype)
    grad = Case("softmax_grad", [m.blank(4, 2)], [m.normal(4), x], (2,))
    yield Case("softmax", [m.blank(4)], [x], (2,), then=grad)
    for (rows, n), reduction in product([*ROWS, (300, 3)], range(3)):
        logits, targets = m.normal(rows, n), m.integers(-1, n, rows)
        loss = (rows,) if reduction == 0 else ()
        stats, count, params = m.blank(rows, 2), m.integers(7, 8), (-1, reduction)
        ins = [logits, targets, stats, count, m.normal(*loss)]
        grad = Case("cross_entropy_grad", [logits], ins, params)
        yield Case("cross_entropy", [m.blank(*loss), stats, count], ins[:2], params, then=grad)


def norms(m: Maker) -> Cases:
    for (rows, n), center in product([*ROWS, (1030, 5)], (0, 1)):
        x, g, stats = m.normal(rows, n), m.normal(rows, n), m.blank(rows, 2)
        weight, bias = (m.normal(n), m.normal(n)) if center else (None, None)
        grads = [g, m.blank(n), m.blank(n) if center else None]
        addend = m.normal(rows, n) if center else None
        grad = Case("norm_grad", grads, [g, x, weight, stats, addend], (center,))
        yield Case("norm", [m.blank(rows, n), stats], [x, weight, bias], (0.1, center), then=grad)
    for shape in [(2, 1, 1), (5, 3, 37), (1100, 35, 1), (1, 2, 1100)]:
        x, g, c = m.normal(*shape) + 5, m.normal(*shape), shape[1]
        yield Case("batch_stats", [m.blank(c), m.blank(c)], [x])
        for outs in (
            [None, m.blank(c), None],
            [m.blank(*shape), None, None],
            [g, m.blank(c), m.blank(c)],
        ):
            yield Case("batch_norm_grad", outs, [g, x, m.normal(c) + 5, m.normal(c), m.normal(c)])


def indexings(m: Maker) -> Cases:
    for n, rows, width in [(0, 3, 2), (5, 1, 3), (70, 9, 37), (300, 200, 2), (17000, 2, 1)]:
        ids = m.integers(0, rows, n)
        yield Case("embedding", [m.blank(n, width)], [ids, m.normal(rows, width)])
        yield Case("embedding_grad", [m.normal(rows, width)], [ids, m.normal(n, width)])
    for outer, n, picks, inner in [(2, 3, 0, 2), (1, 50, 300, 1), (3, 4, 9, 40)]:
        indices = m.integers(-n, n, inner, picks, outer).T
        yield Case(
            "gather", [m.blank(*indices.shape)], [indices, m.normal(outer, n, inner)[:, ::-1]]
        )
        yield Case("gather_grad", [m.normal(outer, n, inner)], [indices, m.normal(*indices.shape)])
    yield Case(
        "gather", [np.zeros_like(indices, order="C")], [indices, m.integers(0, 2**62, 3, 4, 40)]
    )
    for n in (0, 5, 2500):
        x = m.normal(n)
        yield Case("dropout", [x], [x, np.array([2**62, 4])], (0.3, 2))
        yield Case("random_bits", [m.integers(0, 1, n)], [np.array([2**62, 4])], (2,))
    for shape in [(0, 4), (3, 1), (300, 8), (1, 8192)]:
        yield Case("hadamard", [m.blank(*shape)], [m.normal(*shape)], (0.3,))


def scatters(m: Maker) -> Cases:
    sizes = [(2, 3, 0, 2), (1, 50, 300, 1), (3, 4, 9, 40), (2, 9, 1, 5)]
    for (outer, n, picks, inner), from_end in product(sizes, (0, 1)):
        each = m.integers(-n * from_end, n, inner, picks, outer).T
        for indices in (each, np.broadcast_to(each[:1, :, :1], each.shape)):
            for out in (m.normal(outer, n, inner), m.normal(outer, n + 1, 2 * inner)[:, 1:, ::2]):
                yield Case("scatter", [out], [indices, m.normal(*each.shape)], (from_end,))
            yield Case("gather", [m.blank(*each.shape)], [indices, m.normal(outer, n, inner)])
            yield Case("gather_grad", [m.normal(outer, n, inner)], [indices, m.normal(*each.shape)])
        ins = [each, m.integers(-(2**62), 2**62, *each.shape)]
        yield Case("scatter", [m.integers(0, 9, outer, n, inner)], ins, (from_end,))
        yield Case("gather_grad", [m.integers(0, 9, outer, n, inner)], ins)


def cumulations(m: Maker) -> Cases:
    for shape, reverse in product([(2, 0, 3), (3, 1, 1), (2, 37, 1), (2, 5, 70)], (0, 1)):
        for x in (m.normal(*shape), m.normal(*shape[::-1]).T, m.integers(-99, 99, *shape)):
            for kind, weights in [(0, None), (1, None), (0, x[:, :0:-1])]:
                yield Case("cumulate", [np.ones(shape, x.dtype)], [x, weights], (kind, reverse))


def sorts(m: Maker) -> Cases:
    edges = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-40]
    sizes = [(2, 0, 2, 0), (2, 9, 3, 1), (2, 9, 3, 9), (2, 70, 2, 70), (1, 333, 1, 100)]
    sizes += [(2, 333, 1, 1), (1, 700, 1, 5)]
    for (outer, n, inner, k), flags in product(sizes, product((0, 1), (0, 1))):
        x, integers = m.normal(outer, n, inner).round(1), m.integers(-9, 9, inner, n, outer).T
        if n:
            x[0, m.permutation(n)[:8], 0] = edges
            integers[0, -2:, 0] = -(2**63), 2**63 - 1
        for values in (x, integers) if m.dtype.itemsize == 8 else (x,):
            yield Case("sort", [np.full((outer, k, inner), -1)], [values], flags)


def updates(m: Maker) -> Cases:
    sizes = [3, 0, 4100, *range(50), 0]
    flags = tuple(int(n % 3 > 0) for n in sizes)
    grads = [m.normal(n) for n in sizes]
    targets = [m.normal(n) if adds else m.blank(n) for n, adds in zip(sizes, flags)]
    yield Case("accumulate", targets, grads, flags)
    yield Case("sum_squares", [np.array(np.nan)], [*grads, np.ones(3, "f4"), np.ones(5)])
    yield Case("sum_squares", [np.array(np.nan)], [m.normal(0)])
    for squares in (None, np.array(9.0)):
        ins = [*grads, np.array([0.1, 0.2, 1.5, 0.9, 0.5, 1e-3]), squares]
        params = int(squares is None), *flags
        states = [
            (
                m.normal(n),
                None,
                m.normal(n),
                abs(m.normal(n)),
                abs(m.normal(n)) if squares else None,
                m.integers(0, 3).astype(count),
            )
            for n, count in zip(sizes, cycle(["int64", "float32", "float64"]))
        ]
        coupled = (params[0], int(squares is not None), *flags)
        yield Case("adamw", [t for state in states for t in state], ins, coupled)
        momenta = [
            (m.normal(n), None, m.normal(n) if squares else None, m.integers(0, 2)) for n in sizes
        ]
        yield Case("sgd", [t for state in momenta for t in state], ins, params)


FAMILIES = [
    maps,
    matmuls,
    reductions,
    softmaxes,
    norms,
    attentions,
    indexings,
    scatters,
    cumulations,
    sorts,
    convolutions,
    poolings,
    recurrences,
    updates,
]


def cases(family: Family, dtype: str) -> Cases:
    for case in family(Maker(dtype)):
        yield from case.chain()
