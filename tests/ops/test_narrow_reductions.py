"""The ops that sum, in bfloat16: their gradients, their state, and what they launch."""

import numpy as np
import pytest
from support.ways import WAYS, builder_for, forward_of

from graph import Builder, Parameter, ops, optim
from graph.engines.dtypes import FLOAT32, bfloat16

TARGETS = np.arange(6) % 4


def draw(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(bfloat16())


def same(got, want):
    assert got.dtype == want.dtype and got.tobytes() == want.tobytes()


def gradients(function, arrays):
    parameters = [Parameter(x) for x in arrays]
    g = Builder().build(function(*parameters))
    y = g.forward()
    g.backward(draw(*y.shape, seed=7).astype(y.dtype))
    return [p.grad for p in parameters]


IN_PLACE = {
    "mean": lambda x, w, b: x.mean(0),
    "max": lambda x, w, b: x.max(1),
    "logsumexp": lambda x, w, b: ops.logsumexp(x, -1),
    "layer_norm": ops.layer_norm,
    "rms_norm": lambda x, w, b: ops.rms_norm(x, w),
    "batch_norm": lambda x, w, b: ops.batch_norm(x, None, None, w, b),
    "cross_entropy": lambda x, w, b: ops.cross_entropy(x, TARGETS),
    "selected_log_prob": lambda x, w, b: ops.selected_log_prob(x, TARGETS),
}
FUNCTIONS = IN_PLACE | {
    "group_norm": lambda x, w, b: ops.group_norm(x, 2, w, b),
    "smoothed": lambda x, w, b: ops.cross_entropy(x, TARGETS, label_smoothing=0.1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtypes", ["nnn", "nww", "wnn", "nnw"])
def test_a_gradient_is_that_of_float32_rounded_once(name, dtypes):
    arrays = draw(6, 40), draw(40, seed=1), draw(40, seed=2)
    mixed = [x if which == "n" else x.astype(FLOAT32) for x, which in zip(arrays, dtypes)]
    wanted = gradients(FUNCTIONS[name], [x.astype(FLOAT32) for x in arrays])
    for x, got, want in zip(mixed, gradients(FUNCTIONS[name], mixed), wanted):
        if want is not None:
            same(got, want.astype(x.dtype))


@pytest.mark.parametrize("name", [*IN_PLACE, "softmax"])
def test_a_step_makes_no_widened_copy(name):
    function = IN_PLACE.get(name, lambda x, w, b: ops.softmax(x))
    x, w, b = Parameter(draw(6, 40)), Parameter(draw(40)), Parameter(draw(40))
    step = Builder().build(function(x * 2, w, b).sum()).compile(optim.SGD([x], lr=0.1))
    step()
    launches = [it for it in step.plan.trace.instructions if getattr(it, "kernel", "sgd") != "sgd"]
    whole = [t for it in launches for t in (*it.outs, *it.ins) if t and t.size == x.data.size]
    assert whole and all(t.dtype == bfloat16() or 0 in t.strides for t in whole)


def test_more_ties_than_bfloat16_can_count_share_a_gradient():
    (grad,) = gradients(lambda x: x.max(), [np.ones(259, bfloat16())])
    same(grad, np.full(259, draw(seed=7).astype(FLOAT32) / 259).astype(bfloat16()))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [bfloat16(), FLOAT32])
def test_running_statistics_move(way, dtype):
    running = [Parameter(np.ones(3, dtype), requires_grad=False) for _ in range(2)]
    b, x = builder_for(way), draw(50, 3)
    run = forward_of(b.build(ops.batch_norm(b.input("x", bfloat16()), *running, momentum=0.5)), way)
    for _ in range(2):
        assert run(x).dtype == bfloat16()
    wide = x.astype("float64")
    for p, statistic in zip(running, (wide.mean(0), wide.var(0, ddof=1))):
        assert p.data.dtype == dtype
        tolerance = 2**-7 if dtype == bfloat16() else 1e-6
        np.testing.assert_allclose(p.data.astype("float64"), 0.25 + 0.75 * statistic, 0, tolerance)
