"""Compares a module with the same module written in torch.nn."""

import numpy as np
import pytest
from support.models import builder

from graph import nn, ops

torch = pytest.importorskip("torch")


def assert_close(actual, expected, what=""):
    np.testing.assert_allclose(
        actual, expected.detach().numpy(), 2e-4, 2e-5, True, what, strict=True
    )


def twins(make):
    """`make(nn)` and `make(torch.nn)`, with the same weights, of which none is 0 or 1."""
    torch.manual_seed(0)
    ours, theirs = make(nn), make(torch.nn)
    with torch.no_grad():
        for p in theirs.parameters():
            p.add_(0.2 * torch.randn_like(p))
    layout = [(key, array.shape, str(array.dtype)) for key, array in ours.state_dict().items()]
    assert layout == [
        (key, tuple(t.shape), str(t.dtype).removeprefix("torch."))
        for key, t in theirs.state_dict().items()
    ]
    for listing in ("named_parameters", "named_buffers", "named_children", "named_modules"):
        assert [*dict(getattr(ours, listing)())] == [*dict(getattr(theirs, listing)())]
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def assert_alike(make, *inputs, call=lambda m, *xs: m(*xs), engine="native"):
    """Outputs, gradients and state, in training and then in evaluation. An input is an array, or a
    shape for a random one."""
    rng, b = np.random.default_rng(0), builder(engine)
    arrays = [rng.standard_normal(x, "float32") if isinstance(x, tuple) else x for x in inputs]
    floats = [array.dtype.kind == "f" for array in arrays]
    ours, theirs = twins(make)
    values = [b.input(f"x{i}", requires_grad=flag) for i, flag in enumerate(floats)]
    outputs = _listed(call(ours, *values))
    g = b.build(sum(ops.sin(y + 1).sum() for y in outputs), *outputs)
    for training in (True, True, False):
        for m in (ours, theirs):
            m.train(training).zero_grad()
        tensors = [torch.tensor(array, requires_grad=flag) for array, flag in zip(arrays, floats)]
        expected = _listed(call(theirs, *tensors))
        sum(torch.sin(y + 1).sum() for y in expected).backward()
        for actual, y in zip(g.forward(*arrays)[1:], expected, strict=True):
            assert_close(actual, y)
        grads = g.backward()
        for i, tensor in enumerate(tensors):
            if floats[i]:
                assert_close(grads[f"x{i}"], tensor.grad, f"input {i}")
        for (key, p), twin in zip(ours.named_parameters(), theirs.parameters()):
            assert_close(p.grad, twin.grad, key)
        for key, array in ours.state_dict().items():
            assert_close(array, theirs.state_dict()[key], key)
    for actual, y in zip(g.compile()(*arrays)[1:], expected, strict=True):
        assert_close(actual, y)


def _listed(result):
    return [y for y in (result if isinstance(result, tuple) else [result]) if y is not None]
