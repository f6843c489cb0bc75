"""Convolution, pooling and batch norm: their layers, their shapes, and what they refuse."""

from itertools import product

import numpy as np
import pytest
from support.models import builder

from graph import GraphError, Parameter, nn, ops

X, WEIGHT, VECTOR = np.ones((2, 4, 5, 6), "float32"), np.ones((6, 4, 3, 3), "float32"), np.ones(4)


def run(function, x=X):
    b = builder()
    return b.build(function(b.input("x"))).forward(x)


def frozen(size=4):
    return Parameter(np.ones(size), requires_grad=False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.conv2d(x[0, 0], WEIGHT), r"x must be \(batch, channels, height, width\)"),
        (lambda x: ops.conv2d(x[:, :, :0], WEIGHT), "only the batch may be empty"),
        (lambda x: ops.conv2d(x, WEIGHT[0]), r"weight must be .* has shape \(4, 3, 3\)"),
        (lambda x: ops.conv2d(x, WEIGHT[:0]), "not empty"),
        (lambda x: ops.conv2d(x, WEIGHT[:, :3]), "takes 3 channels, but x has .* with 4"),
        (lambda x: ops.conv2d(x, WEIGHT[:, :1], groups=4), "groups=4 does not divide the 6"),
        (lambda x: ops.conv2d(x, WEIGHT, VECTOR), r"bias must have shape \(6,\), not \(4,\)"),
        (lambda x: ops.conv2d(x, WEIGHT, dilation=3), "covers 7x7 pixels.* only 5x6"),
        (lambda x: ops.conv2d(x, WEIGHT, stride=0), "stride must be at least 1"),
        (lambda x: ops.conv2d(x, WEIGHT, stride=1.5), "stride must be a whole number"),
        (lambda x: ops.conv2d(x, WEIGHT, stride=(1, 1, 1)), "stride must be one number or two"),
        (lambda x: ops.conv2d(x, WEIGHT, padding=-1), "padding must be at least 0"),
        (lambda x: ops.conv2d(x, WEIGHT, padding=2**31), r"padding must be .* below 2\*\*31"),
        (lambda x: ops.conv2d(x, WEIGHT, padding=2**31 - 1), "x with its padding"),
        (lambda x: ops.conv2d(x, WEIGHT, padding="full"), "'same' or 'valid', not 'full'"),
        (lambda x: ops.conv2d(x, WEIGHT, stride=2, padding="same"), "needs a stride of 1"),
        (lambda x: ops.conv2d(x, WEIGHT, groups=0), "groups must be at least 1"),
        (lambda x: nn.Conv2d(4, 6, 3, groups=4)(x), "does not divide out_channels=6"),
        (lambda x: nn.Conv2d(4, 6, 0)(x), "kernel_size must be at least 1"),
        (lambda x: ops.max_pool2d(x, 6), "covers 6x6 pixels.* only 5x6"),
        (lambda x: ops.max_pool2d(x, 3, padding=2), "more than half of kernel_size"),
        (lambda x: ops.max_pool2d(x[0, 0], 2), "x must be"),
        (lambda x: ops.avg_pool2d(x, 2, divisor_override=0), "divisor_override must be at least"),
        (lambda x: ops.adaptive_avg_pool2d(x, 0), "output_size must be at least 1"),
        (lambda x: ops.batch_norm(x[0, 0, 0], None, None), r"x must be \(batch, channels"),
        (lambda x: ops.batch_norm(x, None, None, np.ones(3)), r"weight must have shape \(4,\)"),
        (lambda x: ops.batch_norm(x, frozen(), frozen(5)), r"running_var must have shape \(4,\)"),
        (lambda x: ops.batch_norm(x, frozen(), None), "give both running statistics"),
        (lambda x: ops.batch_norm(x, None, None, training=False), "give both running statistics"),
        (lambda x: ops.batch_norm(x, *[frozen()] * 2), "the same object"),
        (lambda x: ops.batch_norm(x, frozen(), Parameter(VECTOR)), "get no gradient"),
        (lambda x: ops.batch_norm(x, VECTOR * 0, VECTOR), "each must be a Parameter"),
        (lambda x: ops.batch_norm(x[:1, :, :1, :1], None, None), "more than one value a channel"),
        (lambda x: nn.BatchNorm2d(4, momentum="0.1")(x), "momentum must be a number"),
        (lambda x: nn.BatchNorm2d(4, momentum=1.5)(x), "momentum must be .* at most 1"),
        (lambda x: nn.BatchNorm2d(4, eps=-1)(x), "eps must be a number, at least 0"),
        (lambda x: nn.BatchNorm2d(4)(x[0]), r"x must be \(batch, channels, height, width\)"),
    ],
)
def test_bad_arguments(function, message):
    with pytest.raises(GraphError, match=message):
        run(function)


@pytest.mark.parametrize(
    ("layer", "args", "options"),
    [
        ("Conv2d", (4, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2), {}),
        ("Conv2d", (4, 3, 3), {"padding": "same", "bias": False}),
        ("BatchNorm2d", (4, 0.1, 0.3), {}),
        ("MaxPool2d", (2, 3, 1, 2), {"ceil_mode": True}),
        ("AvgPool2d", (3, 2, 1, True, False), {}),
        ("AdaptiveAvgPool2d", ((2, None),), {}),
    ],
)
def test_layers_take_pytorchs_arguments(layer, args, options):
    torch = pytest.importorskip("torch")
    ours, theirs = (getattr(module, layer)(*args, **options) for module in (nn, torch.nn))
    assert [p.shape for p in ours.parameters()] == [p.shape for p in theirs.parameters()]
    for p, tensor in zip(ours.parameters(), theirs.parameters()):
        p.data = tensor.detach().numpy()
    x = np.random.default_rng(0).standard_normal((2, 4, 7, 6), "float32")
    np.testing.assert_allclose(run(ours, x), theirs(torch.tensor(x)).detach(), 1e-5, 1e-6)


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_windows_end_where_pytorchs_do(name):
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).normal(size=(1, 4, 7))
    for size, stride, padding, ceil_mode in product((2, 3, 4), (1, 2, 3, 5), (0, 1), (False, True)):
        options = {
            "kernel_size": size,
            "stride": stride,
            "padding": padding,
            "ceil_mode": ceil_mode,
        }
        want = getattr(torch.nn.functional, name)(torch.tensor(x), **options).numpy()
        got = run(lambda x, options=options: getattr(ops, name)(x, **options), x)
        np.testing.assert_allclose(got, want, 1e-14, strict=True)
