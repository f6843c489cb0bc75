"""Runs a PyTorch function through the tracer and the table, with gradients, beside eager."""

import numpy as np
import torch

from graph import Builder, ops
from graph.torch.lower.lowering import Lowering
from graph.torch.tensors.arrays import tensor_of, values_of
from graph.torch.tensors.dtypes import held_as
from graph.torch.trace.leaves import numbers_of
from graph.torch.trace.nesting import flatten
from graph.torch.trace.tracing import trace


def cotangents(outputs):
    rng = np.random.default_rng(0)
    return [torch.as_tensor(rng.normal(size=tuple(it.shape))).to(it.dtype) for it in outputs]


def run_lowered(fn, args, kwargs=None, *, fallback="error", static=True):
    """The function's result, the gradient (or None) of each tensor among its arguments for fixed
    cotangents, the last value of each of those tensors, and the lowering."""
    leaves, nesting = flatten((args, kwargs or {}), lambda it: isinstance(it, torch.Tensor))
    traced = trace(fn, nesting, leaves, range(len(leaves)) if static else ())
    numbers = numbers_of(leaves)
    program, builder, lowering = traced.specialise(numbers), Builder(), Lowering(fallback)
    tensors = [*leaves, *traced.captured, *traced.carried()]
    inputs = [
        builder.input(f"x{i}", held_as(t.dtype), t.requires_grad) for i, t in enumerate(tensors)
    ]
    values = lowering.lower(program, inputs)
    tracked = {
        v: it for v, it in zip(program.outputs[: traced.returned], values) if v.requires_grad
    }
    returned = [v for v in program.outputs[: traced.returned] if v.requires_grad]
    terms = [
        (tracked[v] * values_of(seed)).sum() for v, seed in zip(returned, cotangents(returned))
    ]
    graph = builder.build(sum(terms) if terms else ops.zeros(()), *values)
    try:
        results = graph.forward(**{it.name: values_of(t) for it, t in zip(inputs, tensors)})
    except Exception as error:
        raise lowering.checks.explain(error) from None
    outputs = [
        tensor_of(it).to(var.dtype)
        for it, var in zip(results[1:] if values else (), program.outputs)
    ]
    found = graph.backward() if terms else {}
    grads = [tensor_of(found[it.name]) if it.name in found else None for it in inputs]
    last = dict(zip(traced.written[::-1], outputs[::-1]))
    after = [last.get(position, t.detach()) for position, t in enumerate(leaves)]
    return traced.finish(outputs, numbers), grads[: len(leaves)], after, lowering


def run_eager(fn, args, kwargs=None):
    """The first three of `run_lowered`, from PyTorch, on copies of the arguments."""
    leaves, nesting = flatten((args, kwargs or {}), lambda it: isinstance(it, torch.Tensor))
    copies = [t.detach().clone().requires_grad_(t.requires_grad) for t in leaves]
    args, kwargs = nesting.build(iter(copies))
    result = fn(*args, **kwargs)
    tracked = [t for t in flatten(result, torch.is_tensor)[0] if t.requires_grad]
    if tracked:
        torch.autograd.backward(tracked, cotangents(tracked))
    grads = [it.grad if t.requires_grad else None for t, it in zip(leaves, copies)]
    return result, grads, [t.detach() for t in copies]


def assert_like_eager(fn, *args, kwargs=None, rtol=1e-4, atol=1e-5, **options):
    """Results, gradients and writes in place are eager PyTorch's. Returns the lowering."""
    expected, expected_grads, expected_after = run_eager(fn, args, kwargs)
    result, grads, after, lowering = run_lowered(fn, args, kwargs, **options)
    close = {"rtol": rtol, "atol": atol, "equal_nan": True}
    torch.testing.assert_close(
        *[flatten(it, torch.is_tensor)[0] for it in (result, expected)], **close
    )
    torch.testing.assert_close(after, expected_after, **close)
    for position, (grad, want) in enumerate(zip(grads, expected_grads)):
        if grad is not None or want is not None:
            torch.testing.assert_close(
                torch.zeros_like(want) if grad is None else grad,
                torch.zeros_like(grad) if want is None else want,
                msg=lambda text, at=position: f"the gradient of tensor {at}: {text}",
                **close,
            )
    return lowering


def leaf(*shape):
    """A random tensor that needs a gradient. The same shape gives the same values."""
    seed = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=seed, requires_grad=True)
