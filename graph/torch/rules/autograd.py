"""Backward hooks, and `torch.autograd.grad`."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from graph import ops
from graph.core.autodiff import BuildsGradients, GradientFor
from graph.core.context import Context
from graph.core.definition import backpropagate
from graph.core.expansion import Operand
from graph.core.leaves import apply, outputs_of
from graph.core.op import Op
from graph.core.value import Value
from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT32
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor
from graph.torch.ir.program import Call, Var
from graph.torch.lower.lowering import Lowering
from graph.torch.lower.pass_through import Identity
from graph.torch.lower.pytorch_node import (
    InPyTorch,
    borrow,
    plain_pytorch,
    specs_of,
    upload,
    with_numbers,
)
from graph.torch.lower.table import rule
from graph.torch.trace.handlers.autograd import OWN_NODE
from graph.torch.trace.handlers.backward_hooks import GRAD, HOOK, Hook

_called_by_grad: ContextVar[frozenset[Hook]] = ContextVar("called_by_grad")


@rule(OWN_NODE)
def own_node(tensors: list[Operand]) -> Value:
    return apply(Identity("identity"), *tensors)


@rule(GRAD)
def grad(
    outputs: list[Operand],
    seeds: list[Operand],
    inputs: list[Operand],
    last: list[bool],
    hooks: frozenset[Hook],
) -> list[Value]:
    token = _called_by_grad.set(hooks)
    try:
        found = backpropagate(outputs, seeds, inputs)
    finally:
        _called_by_grad.reset(token)
    grads = [apply(GradientFor("a gradient"), g, x, optional=(0,)) for g, x in zip(found, inputs)]
    return [apply(Identity("identity"), it) for it in grads]


class _Sink(Op):
    """An operand that wants a gradient, so that a hook is called even if nothing before it
    trains."""

    name = "hook"
    wants_gradient = True

    def infer(self) -> Spec:
        return Spec((), FLOAT32)

    def forward(self, ctx: Context) -> Tensor:
        return ctx.full(*ctx.spec, 0)


class _Hook(BuildsGradients):
    """Its first operands, as they are. The tensors that the hook holds follow, and then a sink."""

    name = "hook"
    narrow = True

    def __init__(self, call: Call) -> None:
        self._hook, self.outputs = call.args["hook"], len(call.results)
        self._results = [replace(it, call=None) for it in call.results]
        held = call.args["held"]
        self._held = [replace(it, call=None, requires_grad=False) for it in call.operands]
        del self._held[: self.outputs]
        self._values = with_numbers(lambda *values: values, held)

    def has_gradient(self, position: int) -> bool:
        return position < self.outputs

    def infer(self, *operands: Tensor) -> list[Spec]:
        return [it.spec for it in operands[: self.outputs]]

    def forward(self, ctx: Context, *operands: Tensor) -> Any:
        if self._held:
            ctx.save(*operands[self.outputs : -1])
        return operands[0] if self.outputs == 1 else operands[: self.outputs]

    def backward(self, ctx: Context, grad: Any) -> Sequence[Tensor | None]:
        grads = [grad] if self.outputs == 1 else grad
        if not self._hook.in_backward:
            return grads
        reached = [at for at, it in enumerate(grads) if it is not None]
        given = [*map(ctx.contiguous, (*[grads[at] for at in reached], *ctx.saved))]
        run = partial(self._on_host, reached, ctx.label)
        return ctx.engine.call(run, given, partial(specs_of, self._results), ctx.label)

    def gradients(
        self, node: Value, upstream: list[Value | None], wanted: list[int]
    ) -> list[Value | None]:
        results: Sequence[Value | None] = upstream
        if self._hook in _called_by_grad.get():
            reached = [at for at, it in enumerate(upstream) if it is not None]
            op = InPyTorch(
                "hook", partial(self._call, reached), self._given(reached), self._results
            )
            held = node.inputs[self.outputs : -1]
            results = outputs_of(apply(op, *[upstream[at] for at in reached], *held))
        return [results[at] for at in wanted]

    def _given(self, reached: list[int]) -> list[Var]:
        return [*[self._results[at] for at in reached], *self._held]

    def _on_host(
        self, reached: list[int], label: str, engine: Engine, *given: Tensor
    ) -> list[Tensor]:
        with plain_pytorch(False):
            tensors = [borrow(engine, t).to(it.dtype) for t, it in zip(given, self._given(reached))]
            return upload(engine, self._call(reached, *tensors), self._results, label)

    def _call(self, reached: list[int], *tensors: torch.Tensor) -> Sequence[torch.Tensor | None]:
        copies = [t.clone() for t in tensors]  # the hook may keep them, or write to them
        copies[: len(reached)] = [t.to(self._hook.devices[at]) for at, t in zip(reached, copies)]
        grads = [*map(dict(zip(reached, copies)).get, range(self.outputs))]
        with self._hook.closure.holding(self._values(*copies[len(reached) :])):
            results = self._hook.function(grads)
        for t, var in zip(results, self._results):
            if t is not None and t.shape != var.shape:
                raise GraphError(
                    f"a hook returned the shape {tuple(t.shape)} for a gradient of {var.shape}"
                )
        return results


@rule(HOOK)
def hook(
    tensors: list[Operand], hook: Hook, held: list[Any], lowering: Lowering
) -> Sequence[Value]:
    kept = [ops.stop_gradient(it) for it in held if isinstance(it, Value)]
    return outputs_of(apply(_Hook(lowering.call), *tensors, *kept, apply(_Sink())))
