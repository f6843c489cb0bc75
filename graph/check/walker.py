"""A walker that looks at what each built-in op makes and saves."""

from __future__ import annotations

from typing import Any

from graph.check.contents import NaNs, check_seal, find_nans, seal
from graph.check.custom import CheckedOp
from graph.core.context import Context
from graph.core.gradients import GradientSums, SparseGradient, densify
from graph.core.walker import Walker
from graph.engines.errors import GraphError, blame
from graph.engines.tensor import Tensor


class CheckedWalker(Walker):
    def _run(self, slots: dict[int, Any], depth: int, index: int) -> None:
        super()._run(slots, depth, index)
        node, ctx = self.schedule.nodes[index], self.contexts[index]
        if isinstance(node.op, CheckedOp):
            return
        for output in node.outputs:
            if nans := find_nans(ctx.engine, slots[output]):
                tainted = [slot for slot in node.inputs if find_nans(ctx.engine, slots[slot])]
                cause = (
                    f"It came in with {self._name(tainted[0])}." if tainted else _own_doing(nans)
                )
                raise GraphError(f"{node.label}: its output holds {nans}. {cause}")
        if ctx.saver.enabled:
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
        if nans := find_nans(ctx.engine, dense):
            name = self._walker._name(slot)
            raise GraphError(f"the gradient for {name} holds {nans}. {_own_doing(nans)}")
        super().add(ctx, slot, grad)


def _own_doing(nans: NaNs) -> str:
    if nans.poison:
        return "The op read dead or uninitialised bytes."
    return (
        "It is an ordinary NaN, with none of poison's bits, and this is the first node to give one."
    )
