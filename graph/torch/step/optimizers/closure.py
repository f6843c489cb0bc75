"""The closure for an optimizer that evaluates the loss several times, as LBFGS does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from graph.torch.step.parameters import Borrowed
from graph.torch.trace.nesting import flatten


class KeptCall(NamedTuple):
    """One call of a step, kept for a closure."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: torch.Tensor


def kept_call(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> KeptCall:
    """It has copies of the inputs, since the caller may refill them before the update comes."""
    leaves, nesting = flatten((args, kwargs))
    copies = [it.clone() if torch.is_tensor(it) and not it.requires_grad else it for it in leaves]
    args, kwargs = nesting.build(iter(copies))
    return KeptCall(args, kwargs, loss_in(result))


def loss_in(result: Any) -> torch.Tensor:
    return flatten(result, torch.is_tensor)[0][0].clone()


class Closure:
    """Gives the loss and the gradients of an update's calls, which `evaluate` makes again. If it is
    first asked before the optimizer has moved a parameter, it has them already."""

    def __init__(
        self,
        parameters: Sequence[Borrowed],
        losses: list[torch.Tensor],
        evaluate: Callable[[], list[torch.Tensor]],
    ) -> None:
        self._losses, self._evaluate = losses, evaluate
        tensors = [p.tensor for p in parameters if p.requires_grad]
        self._start = [(t, t.detach().clone()) for t in tensors]

    def __call__(self) -> torch.Tensor:
        start, self._start = self._start, []
        ready = start and all(torch.equal(t, was) for t, was in start)
        ready = ready and any(t.grad is not None for t, _ in start)
        return torch.stack(self._losses if ready else self._evaluate()).mean(0)
