"""Runs a function of float arrays forward and backward, here and in PyTorch."""

import numpy as np
import pytest
from support.models import builder

from graph.verify.run_sample import is_float, upstream


def ours(function, *arrays, engine="native"):
    """The result, and then the gradient of each float array."""
    b = builder(engine)
    inputs = [b.input(f"x{i}", x.dtype, is_float(x)) for i, x in enumerate(arrays)]
    g = b.build(function(*inputs))
    y = g.forward(*arrays)
    grads = g.backward(upstream(y.shape, 0).astype(y.dtype))
    return [y, *[grads[name] for name in sorted(grads)]]


def theirs(function, *arrays):
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(x, requires_grad=is_float(x)) for x in arrays]
    y = function(*tensors)
    y.backward(torch.tensor(upstream(tuple(y.shape), 0), dtype=y.dtype))
    return [y.detach().numpy(), *[x.grad.numpy() for x in tensors if x.requires_grad]]


def assert_close(got, want, tolerance=1e-12, what=""):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=str(what), strict=True)
