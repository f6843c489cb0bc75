"""Hands the gradients to optimizers that must run their own `step`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from graph import optim
from graph.compile.record.tracer import Tracer
from graph.core.state import State
from graph.engines.base import Engine
from graph.engines.dtypes import widened
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Tensor
from graph.optim.base import Gradients
from graph.torch.lower.pytorch_node import borrow
from graph.torch.step.parameters import Borrowed
from graph.torch.tensors.devices import wait_for_pytorch


class HandOver(optim.Optimizer):
    """An optimizer of ours whose update only clips the gradients and copies them to `.grad`. Each
    copy is a new tensor, as after `zero_grad`, since PyTorch's optimizer may keep it."""

    def __init__(
        self, optimizers: list[Any], parameters: list[Borrowed], max_grad_norm: float | None
    ) -> None:
        lazy = [it for it in optimizers if isinstance(it, torch.optim.SparseAdam)]
        self._sparse = {id(t) for it in lazy for group in it.param_groups for t in group["params"]}
        """The ids of the tensors whose `.grad` must be sparse."""
        super().__init__(parameters, max_grad_norm)
        self._optimizers = optimizers
        self._grads: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._closures = [_needs_closure(it) for it in optimizers]
        self.needs_closure = any(self._closures)

    def update(self, p: Any, grad: Any, state: Any, hyper: Any) -> Any:
        return p, state

    def _is_lazy(self, p: Any) -> bool:
        return id(p.tensor) in self._sparse

    def trainable_changed(self) -> None:
        pass

    def set_grads(self) -> None:
        """Gives the parameters the gradients of the update that was just made."""
        grads, self._grads = self._grads, []
        for t, grad in grads:
            t.grad = grad if t.grad_dtype in (None, grad.dtype) else grad.to(t.grad_dtype)
        if _any_hooked(tensors := [t for t, _ in grads]):
            with torch.no_grad():
                for t in tensors[::-1]:  # backward reaches the last layers first
                    for hook in [*(t._post_accumulate_grad_hooks or {}).values()]:
                        hook(t)
            if self.max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(tensors, self.max_grad_norm)

    def finish(self, closure: Callable[[], torch.Tensor] | None = None) -> None:
        """Has PyTorch's optimizers make the update whose gradients were just handed over."""
        self.set_grads()
        for it, needs_closure in zip(self._optimizers, self._closures):
            it.step(*([closure] if needs_closure else []))

    def _state_for(self, p: Any) -> dict[str, State]:
        return {}

    def updates(
        self, engine: Engine, storage: Engine, grads: Gradients, squares: Tensor | None
    ) -> list[Launch]:
        assert isinstance(engine, Tracer)
        engine.phase = Phase.UPDATE
        copy = partial(self._copy, [p for p in grads if isinstance(p, Borrowed)])
        engine.call(copy, [squares, *grads.values()], list, "gradients")
        return []

    def _copy(
        self, parameters: list[Borrowed], engine: Engine, squares: Tensor | None, *grads: Tensor
    ) -> list[Tensor]:
        memory, scale, self._grads = engine.memory, 1.0, []
        with torch.inference_mode(False), np.errstate(all="ignore"):
            # Hooks see the gradients before they are clipped, and may change them.
            if squares is not None and not _any_hooked([p.tensor for p in parameters]):
                norm = np.sqrt(memory.download(squares))
                scale = float(np.minimum(self.max_grad_norm / (norm + 1e-6), 1))
            for p, grad in zip(parameters, grads):
                copy = torch.empty_like(p.tensor)
                if copy.is_cpu:  # PyTorch's threads would take the cores from ours
                    np.multiply(
                        memory.view(grad), scale, p.view_of(copy), dtype=widened(grad.dtype)
                    )
                else:
                    torch.mul(borrow(engine, grad), scale, out=copy.permute(p.order))
                if p.marks_rows:
                    copy = _looked_up_rows(copy, borrow(engine, grad))
                self._grads.append((p.tensor, copy))
        wait_for_pytorch(memory.device)
        return []


def _looked_up_rows(dense: torch.Tensor, marked: torch.Tensor) -> torch.Tensor:
    """As a sparse tensor, the rows in which `marked` is not all -0.0."""
    rows = ((marked != 0) | ~marked.signbit()).any(1).nonzero()[:, 0]
    return torch.sparse_coo_tensor(
        rows[None], dense[rows], dense.shape, is_coalesced=True, check_invariants=False
    )


def _any_hooked(tensors: list[torch.Tensor]) -> bool:
    return any(t._post_accumulate_grad_hooks for t in tensors)


def _needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    required = closure is not None and closure.default is closure.empty
    return required or isinstance(optimizer, torch.optim.LBFGS)
