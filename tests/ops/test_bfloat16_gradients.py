"""The bfloat16 gradients of ops that add many terms are those of float32, rounded once."""

import numpy as np
import pytest
from support.ways import builder_for, step_of

from graph import Parameter, ops, optim
from graph.engines.dtypes import FLOAT32, bfloat16
from graph.loops.recurrence import gru, lstm

CALLS = {
    "conv2d": (lambda *given: ops.conv2d(*given, 2, 1), [(2, 30, 9, 9), (5, 30, 3, 3), (5,)]),
    "conv_transpose2d": (ops.conv_transpose2d, [(2, 3, 5, 5), (3, 4, 3, 3), (4,)]),
    "max_pool2d": (lambda x: ops.max_pool2d(x, 3, 1), [(2, 3, 9, 9)]),
    "avg_pool2d": (lambda x: ops.avg_pool2d(x, 3, 1), [(2, 3, 9, 9)]),
    "attention": (
        lambda q, k, v, bias: ops.attention(q, k, v, 2, True, bias),
        [(2, 9, 8), (2, 9, 4), (2, 9, 4), (9, 9)],
    ),
    "lstm": (lambda *given: lstm(*given)[0], [(5, 3, 16), (16, 4), (3, 4), (3, 4)]),
    "gru": (lambda *given: gru(*given)[0], [(5, 3, 12), (12, 4), (12,), (3, 4)]),
}


@pytest.mark.parametrize("way", ["walked", "compiled"])
@pytest.mark.parametrize("name", CALLS)
def test_a_step_applies_the_float32_gradient_rounded_once(name, way):
    (function, shapes), rng = CALLS[name], np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(bfloat16()) for shape in shapes]
    narrow, wide = ([Parameter(x.astype(it)) for x in arrays] for it in (bfloat16(), FLOAT32))
    g = builder_for("walked").build(function(*wide))
    seed = rng.normal(size=g.forward().shape).astype(bfloat16())
    g.backward(seed.astype(FLOAT32))
    g = builder_for(way).build((function(*narrow) * seed).sum())
    step_of(g, optim.SGD(narrow, lr=1.0), way)()
    for got, p in zip(narrow, wide):
        assert (
            got.data.tobytes() == (p.data - p.grad.astype(bfloat16())).astype(bfloat16()).tobytes()
        )
