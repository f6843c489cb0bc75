"""A walker that looks at what each built-in op makes and saves."""

from __future__ import annotations

from functools import partial
from typing import Any

from graph.check.contents import NaNs, check_seal, find_nans, seal
from graph.check.custom import CheckedOp
from graph.core.context import Context
from graph.core.gradients import GradientSums, SparseGradient, densify
from graph.core.walker import Walker
from graph.engines.base import Engine
from graph.engines.errors import GraphError, blame
from graph.engines.tensor import Tensor


class CheckedWalker(Walker):
    """It looks at data through `Engine.call`, so that the checks of a loop's body are recorded."""

    _checks = True
    _seals = True
    """Whether it also checks that saves stay as they were."""

    def _run(self, slots: dict[int, Any], depth: int, index: int) -> None:
        super()._run(slots, depth, index)
        node, ctx = self.schedule.nodes[index], self.contexts[index]
        if isinstance(node.op, CheckedOp):
            return
        check = partial(_check_outputs, [self._name(slot) for slot in node.inputs])
        try:
            ctx.engine.call(check, [slots[s] for s in node.inputs + node.outputs], list, node.label)
        except GraphError as error:
            blame(error, node.label)
            raise
        if ctx.saver.enabled and self._seals:
            seal(ctx.engine, ctx.saver)

    def backward(self, seed: Tensor, wanted: Any) -> list[Tensor | None]:
        if nans := find_nans(self.own.engine, seed):
            raise GraphError(f"the gradient given to backward holds {nans}")
        return super().backward(seed, wanted)

    def _backward_node(self, sums: GradientSums, index: int) -> None:
        node, ctx = self.schedule.nodes[index], self.contexts[index]
        if isinstance(node.op, CheckedOp):
            return super()._backward_node(sums, index)
        try:
            check_seal(ctx.engine, ctx.saver)
        except GraphError as error:
            blame(error, f"the backward of {node.label}")
            raise
        return super()._backward_node(_CheckedSums(sums, self), index)

    def _name(self, slot: int) -> str:
        schedule = self.schedule
        if slot in schedule.inputs:
            return f"input {schedule.inputs[slot].name!r}"
        if slot in schedule.parameters:
            return f"parameter {schedule.parameters[slot].name!r}"
        producer = schedule.producers[slot]
        return "a constant" if producer is None else schedule.nodes[producer].label


class _CheckedSums(GradientSums):
    """The same sums, with a look at each gradient on its way in."""

    def __init__(self, sums: GradientSums, walker: CheckedWalker) -> None:
        vars(self).update(vars(sums))
        self._walker = walker

    def add(self, ctx: Context, slot: int, grad: Tensor | SparseGradient) -> None:
        dense = grad if isinstance(grad, Tensor) else densify(ctx, [grad])
        ctx.engine.call(
            partial(_check_gradient, self._walker._name(slot)), [dense], list, ctx.label
        )
        super().add(ctx, slot, grad)


def _check_outputs(names: list[str], engine: Engine, *tensors: Any) -> list[Tensor]:
    """`tensors` are a node's operands, one for each name, and then its outputs."""
    for output in tensors[len(names) :]:
        if nans := find_nans(engine, output):
            tainted = [name for name, x in zip(names, tensors) if find_nans(engine, x)]
            cause = f"It came in with {tainted[0]}." if tainted else _own_doing(nans)
            raise GraphError(f"its output holds {nans}. {cause}")
    return []


def _check_gradient(name: str, engine: Engine, grad: Tensor) -> list[Tensor]:
    if nans := find_nans(engine, grad):
        raise GraphError(f"the gradient for {name} holds {nans}. {_own_doing(nans)}")
    return []


def _own_doing(nans: NaNs) -> str:
    if nans.poison:
        return "The op read dead or uninitialised bytes."
    return (
        "It is an ordinary NaN, with none of poison's bits, and this is the first node to give one."
    )
