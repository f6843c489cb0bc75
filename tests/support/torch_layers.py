"""Helpers for the tests of the rules of layers."""

import torch
from support.lowered import assert_like_eager
from torch.func import functional_call

from graph.torch.trace.nesting import flatten
from graph.torch.trace.tracing import trace


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def assert_module_like_eager(module, *args, kwargs=None, **options):
    """Its parameters get eager's gradients, and its buffers eager's next values."""

    def call(state, args, kwargs):
        return functional_call(module, state, args, kwargs)

    state = dict(module.named_parameters()) | dict(module.named_buffers())
    return assert_like_eager(call, state, args, kwargs or {}, **options)


def assert_one_trace_serves(fn, first, *others):
    """Each is the shape of the function's argument. The results have eager's shapes."""
    leaves, nesting = flatten(((torch.randn(first),), {}), torch.is_tensor)
    traced = trace(fn, nesting, leaves)
    for shape in others:
        x = torch.randn(shape)
        assert traced.accepts(nesting, [x]), shape
        expected = [t.shape for t in flatten(fn(x), torch.is_tensor)[0]]
        assert [it.shape for it in traced.specialise(shape).outputs[: len(expected)]] == expected
