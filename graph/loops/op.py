"""The node of a scan: it supplies the memory around the iterations, and launches the loops."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from graph.compile.record.tracer import Tracer
from graph.core.access import custom_nodes
from graph.core.autodiff import GradientFor
from graph.core.context import Context
from graph.core.definition import backpropagate
from graph.core.expansion import Operand, full
from graph.core.leaves import Placeholder, apply, outputs_of
from graph.core.op import Op, Weak, result_type
from graph.core.value import Value
from graph.engines.arrays import check_shape
from graph.engines.base import Engine
from graph.engines.dtypes import is_float, is_narrow, promote, widened
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.loops import sweeps
from graph.loops.body import BodyGraph, WantedGradients
from graph.loops.iteration import Given, Iteration

_MAX_PLANS = 64


class Scan(Op):
    """Its operands and outputs are those of `graph`, with time as the first axis of xs and ys."""

    name = "scan"
    numbers = loops = True
    narrow = True
    widens_in_vjp = False  # its body has the dtypes of its operands

    def __init__(self, graph: BodyGraph, reverse: bool) -> None:
        self.graph, self.reverse = graph, reverse
        self.outputs, self.scopes = len(graph.results), frozenset(graph.schedule.scopes)
        self.custom_nodes = custom_nodes(graph.schedule.nodes)
        self._plans = weakref.WeakKeyDictionary[Engine, dict[Any, Iteration]]()
        self._adjoints: dict[WantedGradients, tuple[Scan | None, Scan]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Scan, (self.graph, self.reverse)  # with no plans

    def infer(self, *operands: Any) -> None:
        shapes: list[Shape] = [getattr(operands[i], "shape", ()) for i in self.graph.xs]
        if not all(shapes):
            raise GraphError("each of xs needs an axis to scan along, and one has shape ()")
        if len(lengths := {shape[0] for shape in shapes}) > 1:
            raise GraphError(f"xs must all have one length, not {sorted(lengths)}")

    def forward(self, ctx: Context, *operands: Any) -> Any:
        graph = self.graph
        given, plain = self._promoted(ctx, operands)
        count = operands[graph.xs[0]].shape[0]
        ctx.specs = [Spec(given[i].shape, given[i].dtype) for i in graph.carry]
        ctx.specs += [
            Spec((count, *plain.results[i].shape), plain.results[i].dtype) for i in graph.ys
        ]
        for shape, _ in ctx.specs:
            check_shape(shape, "the result")
        outputs = [ctx.empty(*spec) for spec in ctx.specs]
        memory = {i: ctx.copy(outputs[i], operands[i]) for i in graph.carry}
        memory |= {i: self._in_order(_dense_slices(ctx, operands[i])) for i in graph.xs}
        memory |= {i: ctx.contiguous(operands[i]) for i in graph.outer if i in plain.operands}
        ys = {i: self._in_order(outputs[i]) for i in graph.ys}
        plan = plain
        if True in ctx.needs:
            plan = self._plan(ctx, given, self._wanted(given, plain, ctx.needs, ctx.reached))
        sweeps.forward(ctx, plan, plain, count, memory, ys)
        return outputs[0] if self.outputs == 1 else tuple(outputs)

    def backward(self, ctx: Context, grad: Any) -> list[Tensor | None]:
        graph, upstream = self.graph, [grad] if self.outputs == 1 else grad
        plan: Iteration = ctx.saved[0]
        count, wanted = ctx.inputs[graph.xs[0]].shape[0], plan.wanted
        grads = {i: ctx.full(*plan.grads[i].spec, 0) for i in wanted.outer}
        for i in wanted.carry:
            grads[i] = ctx.copy(ctx.empty(*ctx.specs[i]), 0 if upstream[i] is None else upstream[i])
        grads |= {i: ctx.empty(*ctx.inputs[i]) for i in wanted.xs}
        y_grads = {}
        for i in wanted.ys:
            y = ctx.full(*ctx.specs[i], 0) if upstream[i] is None else upstream[i]
            y_grads[i] = self._in_order(_dense_slices(ctx, y))
        in_order = grads | {i: self._in_order(grads[i]) for i in wanted.xs}
        sweeps.backward(ctx, count, in_order, y_grads)
        return [grads.get(i) for i in range(len(graph.operands))]

    def vjp(self, ctx: Context, grad: Any, *operands: Any) -> list[Value | None]:
        """Two more scans: one stacks the carries, and one goes back through them."""
        graph, upstream = self.graph, [grad] if self.outputs == 1 else grad
        given, plain = self._promoted(ctx, operands)
        wanted = self._wanted(given, plain, ctx.needs, [it is not None for it in upstream])
        order = (*wanted.carry, *wanted.outer, *wanted.xs)
        if not order:
            return [None] * len(operands)
        if wanted not in self._adjoints:
            self._adjoints[wanted] = self._stacking(), self._adjoint(wanted)
        stacking, adjoint = self._adjoints[wanted]
        carries = outputs_of(apply(stacking, *operands))[len(graph.carry) :] if stacking else ()
        sums = [
            full(given[i].shape, given[i].dtype, 0) if upstream[i] is None else upstream[i]
            for i in wanted.carry
        ]
        sums += [full(given[i].shape, widened(given[i].dtype), 0) for i in wanted.outer]
        y_grads, rest = [upstream[i] for i in wanted.ys], operands[len(graph.carry) :]
        grads = dict(zip(order, outputs_of(apply(adjoint, *sums, *carries, *y_grads, *rest))))
        return [grads.get(i) if needed else None for i, needed in enumerate(ctx.needs)]

    def _stacking(self) -> Scan | None:
        """The same loop, whose ys are the carry that each iteration starts from."""
        graph = self.graph
        if not graph.carry:
            return None
        carry, xs, outer = _placeholders(graph)
        results = graph([*carry, *xs, *outer])[: len(carry)] + carry
        return Scan(BodyGraph(carry, xs, outer, results, graph.streams), self.reverse)

    def _adjoint(self, wanted: WantedGradients) -> Scan:
        """The loop in the other direction. It carries the gradients of the carry and of the outer
        values, and its ys are those of xs."""
        graph = self.graph
        carry, xs, outer = _placeholders(graph)
        operands = [*carry, *xs, *outer]
        roots = (*wanted.carry, *wanted.ys)
        seeds: list[Value] = [Placeholder("gradient") for _ in roots]
        totals: list[Value] = [Placeholder("gradient") for _ in wanted.outer]
        results = graph(operands)
        fit = GradientFor("a gradient in a scan")
        order = (*wanted.carry, *wanted.outer, *wanted.xs)
        found = backpropagate(
            [results[i] for i in roots],
            [apply(fit, seed, results[i]) for seed, i in zip(seeds, roots)],
            [operands[i] for i in order],
        )
        grads = {i: apply(fit, it, operands[i], optional=(0,)) for i, it in zip(order, found)}
        grads |= {i: total + grads[i] for i, total in zip(wanted.outer, totals)}
        carry_seeds, y_seeds = seeds[: len(wanted.carry)], seeds[len(wanted.carry) :]
        body = BodyGraph(
            carry_seeds + totals, carry + y_seeds + xs, outer, [*grads.values()], graph.streams
        )
        return Scan(body, not self.reverse)

    def _promoted(self, ctx: Context, operands: Sequence[Any]) -> tuple[list[Any], Iteration]:
        """What an iteration is given, and its plan with no gradients. As in a Python loop, the
        carry takes a wider dtype if the body returns one."""
        graph, given = self.graph, list(operands)
        tensors = [x.tensor if isinstance(x, Operand) else x for x in operands]
        common = result_type(*tensors)
        for i, (x, tensor) in enumerate(zip(operands, tensors)):
            shape = getattr(x, "shape", ())
            if i in graph.carry:
                follows = isinstance(tensor, Weak | float) and is_narrow(common)
                given[i] = Given(shape, common if follows else result_type(tensor))
            elif isinstance(tensor, Tensor | Spec):
                given[i] = Given(shape[i in graph.xs :], x.dtype, isinstance(tensor, Weak))
        while True:
            plain = self._plan(ctx, given, WantedGradients())
            wider = [
                Given(x.shape, promote(x.dtype, y.dtype))
                for x, y in zip(given[: len(graph.carry)], plain.results)
            ]
            if wider == given[: len(wider)]:
                return given, plain
            given[: len(wider)] = wider

    def _wanted(
        self, given: Sequence[Any], plain: Iteration, needs: Sequence[bool], reached: Sequence[bool]
    ) -> WantedGradients:
        takes = [isinstance(x, Given) and is_float(x.dtype) for x in given]
        gives = [is_float(spec.dtype) for spec in plain.results]
        return self.graph.gradients(needs, reached, takes, gives)

    def _plan(self, ctx: Context, given: Sequence[Any], wanted: WantedGradients) -> Iteration:
        engine = ctx.engine.target if isinstance(ctx.engine, Tracer) else ctx.engine
        mode = ctx.mode._replace(evaluating=ctx.mode.evaluating & self.scopes)
        # 1 and 1.0 are equal as keys, and differ as operands.
        key = (*given, *map(type, given), wanted, mode)
        plans = self._plans.setdefault(engine, {})
        plan = plans.pop(key, None) or Iteration(self.graph, engine, given, wanted, mode)
        plans[key] = plan  # the least recently used comes first
        for old in [*plans][:-_MAX_PLANS]:
            plans.pop(old, None)
        return plan

    def _in_order(self, t: Tensor) -> Tensor:
        """With its first axis in the order of the iterations."""
        return t.flipped(0) if self.reverse else t


def _placeholders(graph: BodyGraph) -> list[list[Value]]:
    groups = graph.carry, graph.xs, graph.outer
    return [[Placeholder(graph.operands[i].name) for i in group] for group in groups]


def _dense_slices(ctx: Context, t: Tensor) -> Tensor:
    """A plan expects each slice to be contiguous, wherever it lies."""
    first = t.narrow(0, 0, min(t.shape[0], 1))
    if first.contiguous:
        return t
    return ctx.contiguous(first).broadcast(t.shape) if t.strides[0] == 0 else ctx.contiguous(t)
