"""A loop's body as a graph of its own, whose only leaves are placeholders and numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from graph.core.copies import AfterValues
from graph.core.op import Op
from graph.core.schedule import Schedule, reachable
from graph.core.value import Size, Value


class WantedGradients(NamedTuple):
    """Which gradients an iteration's backward takes and gives."""

    carry: tuple[int, ...] = ()
    """The parts of the carry whose gradient it both takes and gives."""
    ys: tuple[int, ...] = ()
    """The positions among the results of the ys whose gradient it takes."""
    xs: tuple[int, ...] = ()
    """The positions among the operands of the xs whose gradient it gives."""
    outer: tuple[int, ...] = ()
    """The same for the outer values, whose gradients add up over the iterations."""


class BodyGraph:
    """`results` are the next carry and then the ys. Its operands are `carry`, `xs` and `outer`.

    `streams` numbers its random ops, and is shared with the bodies of its gradients so that they
    draw the same numbers. If there are any, the last of `xs` is the iteration's key.
    """

    def __init__(
        self,
        carry: Sequence[Value],
        xs: Sequence[Value],
        outer: Sequence[Value],
        results: Sequence[Value],
        streams: Mapping[Op, int],
    ) -> None:
        self.operands, self.results, self.streams = [*carry, *xs, *outer], results, streams
        self.carry = range(len(carry))
        self.xs = range(len(carry), len(carry) + len(xs))
        self.outer = range(self.xs.stop, len(self.operands))
        self.ys = range(len(carry), len(results))
        # As outputs, even the placeholders that nothing reads get slots.
        self.schedule = Schedule([*results, *self.operands])
        self.result_slots = self.schedule.outputs[: len(results)]
        self.operand_slots = self.schedule.outputs[len(results) :]

    def __reduce__(self) -> tuple[Any, ...]:
        carry, xs, outer = [
            [self.operands[i] for i in it] for it in (self.carry, self.xs, self.outer)
        ]
        return BodyGraph, (carry, xs, outer, AfterValues(self.results, self.results), self.streams)

    def __call__(self, operands: Sequence[Value]) -> list[Value]:
        """Its results for other operands."""
        replaced = dict(zip(map(id, self.operands), operands))
        return copies(self.results, reachable(self.results), replaced)

    def gradients(
        self,
        needs: Sequence[bool],
        reached: Sequence[bool],
        takes: Sequence[bool],
        gives: Sequence[bool],
    ) -> WantedGradients:
        """`needs` has a flag for each operand that wants a gradient, and `reached` for each result
        that gets one from outside. The carry hands both on from one iteration to the next.
        `takes` and `gives` say which operands and results are floats."""
        schedule, ins, outs = self.schedule, self.operand_slots, self.result_slots
        leaves = {slot for slot, needed, is_float in zip(ins, needs, takes) if needed and is_float}
        while True:
            flows = schedule.flows(leaves)
            if not (more := {ins[i] for i in self.carry if takes[i] and outs[i] in flows} - leaves):
                break
            leaves |= more
        roots = {i for i, flag in enumerate(reached) if flag and gives[i]}
        while True:
            paths = schedule.paths(leaves, [outs[i] for i in roots])
            if not (more := {i for i in self.carry if ins[i] in paths} - roots):
                break
            roots |= more
        return WantedGradients(
            tuple([i for i in self.carry if i in roots and ins[i] in leaves]),
            tuple([i for i in self.ys if i in roots and outs[i] in paths]),
            tuple([i for i in self.xs if ins[i] in paths]),
            tuple([i for i in self.outer if ins[i] in paths]),
        )


def copies(
    results: Sequence[Value], nodes: Sequence[Value], replaced: Mapping[int, Value]
) -> list[Value]:
    """`results` made again by the ops of `nodes`, which are in order, from other values where
    `replaced` has one by id."""
    made = dict(replaced)
    for node in nodes:
        if node.op is not None:
            inputs = tuple([made.get(id(x), x) for x in node.inputs])
            copy = (Size if isinstance(node, Size) else Value)(node.op, inputs, node.name)
            copy.checkpoints, copy.scope, copy.source = node.checkpoints, node.scope, node.source
            made[id(node)] = copy
    return [made.get(id(value), value) for value in results]
