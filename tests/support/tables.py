"""A model that looks up a few rows of a table, twice, and the calls that train it."""

import numpy as np
from support.optimizers import everything
from support.ways import builder_for, step_of

from graph import Parameter, ops

ROWS, WIDTH, PADDING = 900, 37, 3


def first_table():
    table = np.random.default_rng(0).normal(size=(ROWS, WIDTH))
    table[::7, 0] = -0.0
    return table


def table_model(kind, b=None, dtype="float32", **options):
    """Only the first lookup has a padding row."""
    b, table = b or builder_for("compiled"), Parameter(first_table().astype(dtype), "table")
    first, second = ops.embedding(b.input("a"), table, PADDING), ops.embedding(b.input("b"), table)
    g = b.build((ops.tanh(first) * b.input("scale", dtype)).sum() + (second * second).mean())
    return g, kind([table], lr=0.1, **options)


def lookups(call):
    """Ids repeat within a call and between calls. Some get a gradient of 0, and some of -0."""
    rng = np.random.default_rng(call)
    a, b = rng.integers(0, 30, (4, 5)) * 29, rng.integers(0, 30, 6) * 29
    a[0, :2], b[0] = PADDING, PADDING if call % 3 == 0 else ROWS - 1
    scale = rng.normal(size=(4, 5, 1))
    scale[1], scale[2] = 0.0, -0.0
    return {"a": a, "b": b, "scale": scale}


def trained(kind, way, builder=None, **options):
    """The step, and all state after four calls."""
    g, opt = table_model(kind, builder or builder_for(way), **options)
    step = step_of(g, opt, way)
    for call in range(4):
        step(**lookups(call))
    return step, everything(opt)


def is_sparse(step):
    """Whether its plan has no room for a gradient of the table, even in bfloat16."""
    return all(it.nbytes < ROWS * WIDTH * 2 for it in step.plan.allocations)
