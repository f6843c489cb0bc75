"""Empty arrays as inputs, parameters and gradients."""

import numpy as np
import pytest
from support.empties import arrays_of, emptied, outcome, results
from support.models import assert_same_bits
from support.ways import WAYS, builder_for, forward_of

from graph import Parameter, ops, scan
from graph.core.registry import REGISTRY

EMPTY, FULL = np.ones((0, 32), "float32"), np.ones((4, 32), "float32")
MODELS = {
    "last": lambda x, y: ops.concatenate([y, x]),
    "first": lambda x, y: ops.concatenate([x, y, x]),
    "side by side": lambda x, y: ops.concatenate([ops.concatenate([x, x], 1)[:, 32:], y]),
    "scanned": lambda x, y: scan(lambda h, row: (h * row, h), y, x)[0],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model", MODELS)
def test_the_gradient_of_an_empty_array_is_empty(model, way):
    b, x, y = builder_for(way), Parameter(EMPTY), Parameter(FULL)
    given = b.input("x", requires_grad=True)
    loss = ops.square(MODELS[model](x, MODELS[model](given, y))).sum()
    g = b.build(loss, *ops.grad(loss, [given, y]))
    run = g.compile(backward=True) if way == "compiled" else forward_of(g, way)
    for _ in range(3):
        x.grad = y.grad = None
        assert_same_bits(run(EMPTY), [np.float32(128), EMPTY, 2 * FULL])
        if way != "compiled":
            assert_same_bits(g.backward()["x"], EMPTY)
        assert_same_bits([x.grad, y.grad], [EMPTY, 2 * FULL])


@pytest.mark.parametrize(("turn", "name"), list(enumerate(sorted(REGISTRY))))
def test_an_op_with_empty_axes_agrees_with_numpy_or_is_refused_by_name(turn, name):
    samples = list(emptied(name))
    for at in np.random.default_rng(turn).permutation(len(samples))[:2]:
        sample, way = samples[at], ("compiled", "trained", "ops.grad")[(turn + at) % 3]
        expected = outcome(name, sample, "numpy")
        if isinstance(expected, str):
            assert expected.startswith(f"{name}#") and outcome(name, sample, way) == expected
            continue
        shapes = [x.shape for x in arrays_of(sample) if x.dtype.kind == "f"]
        assert [grad.shape for grad in expected[1:]] == shapes
        for found, want in zip(results(name, sample, way), expected, strict=True):
            np.testing.assert_allclose(found, want, 1e-9, 1e-12, strict=True)
