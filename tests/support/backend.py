"""Compares a function under torch.compile(backend="pinarena") with the same function in eager."""

import copy
from contextlib import contextmanager

import torch
from torch.utils import _pytree as pytree

from arena import Arena
from graph.torch.backend import autograd_node, region


def compiled(function, arena=None, fallback="error", **settings):
    options = {"arena": arena or Arena(poison=True), "fallback": fallback}
    return torch.compile(function, backend="pinarena", options=options, **settings)


def normal(*shape, grad=True):
    return torch.randn(shape, dtype=torch.float64).requires_grad_(grad)


def tensors_of(item):
    return [it for it in pytree.tree_leaves(item) if isinstance(it, torch.Tensor)]


def loss_of(results):
    return sum((it * it.detach().cos()).sum() for it in tensors_of(results) if it.requires_grad)


def observe(function, args, owner=None):
    """All that a caller can see of a call and its backward."""
    results = function(*args)
    outputs, inputs = tensors_of(results), tensors_of(args)
    if isinstance(owner, torch.nn.Module):
        inputs += [*owner.parameters(), *owner.buffers()]
    if any(it.requires_grad for it in outputs):
        loss_of(results).backward()
    everything = outputs + inputs
    return {
        "results": pytree.tree_leaves(results),
        "inputs": inputs,
        "gradients": [it.grad for it in inputs if it.is_leaf],
        "requires_grad": [it.requires_grad for it in outputs],
        "strides": [s for it in outputs for n, s in zip(it.shape, it.stride()) if n > 1],
        "aliases": [torch._C._is_alias_of(a, b) for a in outputs for b in everything],
    }


def assert_like_eager(function, *calls, **settings):
    """Each of `calls` is a tuple of arguments. Returns how many plans ran."""
    arena, twin = Arena(poison=True), copy.deepcopy(function)
    ours = compiled(twin, arena, **settings)
    with counting(autograd_node.Compiled, "forward") as runs:
        for args in calls:
            found = observe(ours, copy.deepcopy(args), twin)
            torch.testing.assert_close(found, observe(function, copy.deepcopy(args), function))
            arena.assert_unpinned()
    assert runs, "nothing ran on the arena"
    return len(runs)


@contextmanager
def counting(owner, name):
    """A list that grows by one at each call of the function."""
    original, calls = getattr(owner, name), []
    setattr(owner, name, lambda *args: calls.append(name) or original(*args))
    try:
        yield calls
    finally:
        setattr(owner, name, original)


def counting_traces():
    return counting(region, "trace")


def counting_plans():
    return counting(autograd_node, "FunctionPlan")
