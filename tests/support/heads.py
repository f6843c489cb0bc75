"""A small language model whose head can run in tiles."""

import numpy as np
from support.models import builder

from graph import Parameter, ops
from graph.compile.passes import heads

BATCH, TIME, WIDTH, CLASSES = 3, 17, 6, 2051
SMALL = heads.Tiling(0, 0, 7, WIDTH, 100)


def model(loss=ops.cross_entropy, head=ops.linear, dtype="float32", engine="native", tied=False):
    b, rng = builder(engine), np.random.default_rng(0)
    table, weight, bias = (
        Parameter(rng.normal(size=shape).astype(dtype))
        for shape in ((CLASSES, WIDTH), (CLASSES, WIDTH), CLASSES)
    )
    hidden = ops.tanh(ops.embedding(b.input("x"), table))
    return b.build(loss(head(hidden, table if tied else weight, bias), b.input("y")))


def batch(seed, ignored=0.2):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, CLASSES, (2, BATCH, TIME))
    return {"x": x, "y": np.where(rng.random(y.shape) < ignored, -100, y)}


def whole_logits(plan):
    """How many buffers have room for most of the logits, even in bfloat16."""
    sizes = [it.nbytes for it in plan.allocations if "scratch" not in it.label]
    return sum(size >= BATCH * (TIME - 1) * CLASSES * 2 - 1000 for size in sizes)
