"""One model that trains in a compiled step, beside its twin in a plain PyTorch loop."""

import torch
from torch import nn

from graph.torch import compile_step


def small_network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def regression(model, x, y):
    return (model(x) - y).square().mean()


def batch(seed=0, rows=5):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 3, generator=generator), torch.randn(rows, 2, generator=generator)


def _listed(optimizer):
    return optimizer if isinstance(optimizer, list) else [optimizer]


class Twins:
    """Iterating gives the model and the optimizer of each. Every call compares the two."""

    def __init__(self, optimizer, make=small_network, loss=regression, dtype=None, **options):
        pairs = []
        for _ in range(2):
            torch.manual_seed(0)
            model = make().to(dtype)
            pairs.append((model, optimizer(model.parameters())))
        (self.model, self.optimizer), self.reference = pairs
        model, self._loss, self._options = self.model, loss, options
        self.step = compile_step(
            lambda *args, **kwargs: loss(model, *args, **kwargs),
            self.optimizer,
            fallback="error",
            **options,
        )
        self._calls = self._waiting = 0

    def __iter__(self):
        return iter([(self.model, self.optimizer), self.reference])

    def run(self, calls, plainly=False):
        for _ in range(calls):
            self._calls += 1
            self.call(*batch(self._calls), plainly=plainly)

    def call(self, *args, plainly=False, **kwargs):
        if plainly:
            result = self._backward(self.model, args, kwargs)
            self._update(self.optimizer, 1)
        else:
            result = self.step(*args, **kwargs)
        torch.testing.assert_close(result, self._backward(self.reference[0], args, kwargs))
        self._waiting += 1
        if self._waiting == self._options.get("accumulate", 1):
            self._update(self.reference[1], self._waiting)
            self._waiting = 0
        self.compare()

    def flush(self):
        self.step.flush()
        self._update(self.reference[1], self._waiting)
        self._waiting = 0
        self.compare()

    def compare(self):
        close = {"rtol": 1e-4, "atol": 1e-5, "check_stride": True}
        torch.testing.assert_close(*[model.state_dict() for model, _ in self], **close)
        for pair in zip(*[_listed(optimizer) for _, optimizer in self]):
            ours, theirs = [it.state_dict()["state"] for it in pair]
            torch.testing.assert_close(ours, theirs, **close)
            assert [[*it] for it in ours.values()] == [[*it] for it in theirs.values()]

    def _backward(self, model, args, kwargs):
        if not self._waiting:
            model.zero_grad()
        result = self._loss(model, *args, **kwargs)
        (result[0] if isinstance(result, tuple) else result).backward()
        return result

    def _update(self, optimizer, calls):
        groups = [group for it in _listed(optimizer) for group in it.param_groups]
        trained = [p for group in groups for p in group["params"] if p.grad is not None]
        for p in trained:
            p.grad /= calls
        if (limit := self._options.get("max_grad_norm")) is not None:
            nn.utils.clip_grad_norm_(trained, limit)
        for it in _listed(optimizer):
            it.step()
