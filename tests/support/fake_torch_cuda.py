"""Stands in for the parts of `torch.cuda` that a benchmark calls, over CPU tensors."""

from contextlib import contextmanager, nullcontext
from inspect import signature
from itertools import count

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _tensors(tree):
    return [it.detach() for it in tree_leaves(tree) if isinstance(it, torch.Tensor)]


class Graph(TorchDispatchMode):
    """As in a CUDA graph, a capture changes no tensor, and a replay uses the same memory again."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait"
        for argument, given in zip(function._schema.arguments, args):
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(it, it.clone()) for it in _tensors(given)]
        results = function(*args, **kwargs or {})
        if function.namespace == "aten" and not function.is_view:
            self.calls.append((function, args, kwargs or {}, _tensors(results)))
        return results

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, results in self.calls:
            for kept, new in zip(results, _tensors(function(*args, **kwargs))):
                kept.copy_(new)


@contextmanager
def _capture(graph, stream):
    with graph:
        yield
    for tensor, before in reversed(graph.overwritten):
        tensor.copy_(before)


def install(monkeypatch):
    """Each call must also fit the signature of the real function."""

    def checked(real, fake):
        return lambda *args, **kwargs: (
            signature(real).bind(*args, **kwargs) and fake(*args, **kwargs)
        )

    mebibytes = count(0, 2**20)
    fakes = {
        "CUDAGraph": Graph,
        "Stream": object,
        "graph": _capture,
        "stream": nullcontext,
        "synchronize": lambda: None,
        "reset_peak_memory_stats": lambda: None,
        "memory_allocated": lambda: next(mebibytes),
        "max_memory_allocated": lambda: next(mebibytes),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, checked(getattr(torch.cuda, name), fake))
