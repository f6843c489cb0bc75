"""Ops that are defined by other ops, and gradients that are such ops themselves.

The primitives are the ops that launch only the primitive kernels: elementwise programs, reductions,
matmul, gather and scatter, running sums, sorts, arange, random bits, and views. Each has a gradient
rule, `Op.vjp`. Every other op is a `Composite`, whose definition leads down to primitives. The
definition is the source of the op's gradient rule, runs where an engine lacks the op's kernel, and
tests that kernel.

Ranks are unknown while a graph is built, so definitions and rules are expanded when their node
runs, on operands whose shapes and dtypes are known.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graph.core.autodiff import AddGradients, BuildsGradients, GradientFor, Zeros
from graph.core.context import Context
from graph.core.expansion import Operand, cast, evaluate
from graph.core.leaves import apply, outputs_of
from graph.core.op import Gradients, Op, Output
from graph.core.schedule import reachable
from graph.core.value import Literal, Value
from graph.core.widening import widening_casts
from graph.engines.dtypes import FLOAT32, is_float, widened
from graph.engines.errors import GraphError
from graph.engines.launch import running_definition
from graph.engines.tensor import Spec, Tensor


class Composite(Op):
    """An op with a definition. `forward` and `backward` run that definition, unless a subclass
    replaces both with a fast path and lists the fused kernels that it launches."""

    kernels: tuple[str, ...] = ()
    """If the engine lacks one of these for the result's dtype, the definition runs instead."""
    mutable: tuple[int, ...] = ()
    """Operands that another pass may update before this one's backward, so it saves copies."""

    def define(self, ctx: Context, *operands: Any) -> Value | Sequence[Value]:
        """The result, in other ops. Each tensor arrives as an `Operand`. Of `ctx` it may read only
        `training`, `key` and `needs`. Values beyond the op's outputs run in forward, for their
        effect."""
        raise NotImplementedError

    def takes_narrow(self, ctx: Context, operands: Sequence[Any]) -> bool:
        """A definition gets widened operands, or each of its ops would round."""
        return self.narrow and self._has_kernels(ctx, FLOAT32)

    def implementation(self, ctx: Context) -> Op:
        if self._has_kernels(ctx, widened(ctx.spec.dtype)):
            return self
        ctx.engine.fallbacks.add(f"{self.name} ran by its definition")
        return ByDefinition(self)

    def _has_kernels(self, ctx: Context, dtype: np.dtype) -> bool:
        return all(ctx.engine.supports(kernel, dtype) for kernel in self.kernels)

    def vjp(self, ctx: Context, grad: Any, *operands: Any) -> Sequence[Value | None]:
        results = _as_list(self.define(ctx, *operands))[: self.outputs]
        wanted = [x for x, needed in zip(operands, ctx.needs) if needed and _is_float_tensor(x)]
        grads = dict(zip(map(id, wanted), backpropagate(results, _as_list(grad), wanted)))
        return [grads.get(id(x)) for x in operands]

    def forward(self, ctx: Context, *operands: Any) -> Any:
        definition = self.define(ctx, *_as_operands(operands))
        results = self._evaluate(ctx, _as_list(definition))[: self.outputs]
        if (specs := [result.spec for result in results]) != ctx.specs:
            raise GraphError(f"the definition of {self.name} gives {specs}, not {ctx.specs}")
        if True in ctx.needs:
            # Backward computes the intermediates again, so only the operands stay pinned.
            for position, x in enumerate(operands):
                is_mutable = position in self.mutable and x is not None
                ctx.save(ctx.copy(ctx.empty(*x.spec), x) if is_mutable else x)
        return results[0] if self.outputs == 1 else tuple(results)

    def backward(self, ctx: Context, grad: Any) -> Gradients:
        grads = _as_operands(_as_list(grad))
        operands = _as_operands(ctx.saved)
        rule = self.vjp(ctx, grads[0] if self.outputs == 1 else grads, *operands)
        wanted = {i: value for i, value in enumerate(rule) if ctx.needs[i] and value is not None}
        results = dict(zip(wanted, self._evaluate(ctx, list(wanted.values()))))
        found = [results.get(position) for position in range(len(operands))]
        return [None if isinstance(it, Zeros) else it for it in found]

    def _evaluate(self, ctx: Context, values: Sequence[Value]) -> list[Any]:
        # A profile names the op that the user wrote, and not those inside its definition.
        token = running_definition.set(running_definition.get() or self.name)
        try:
            return evaluate(ctx, values)
        finally:
            running_definition.reset(token)


class ByDefinition(Composite):
    """Another op without its fast path."""

    def __init__(self, op: Composite) -> None:
        self.op, self.name, self.outputs, self.mutable = op, op.name, op.outputs, op.mutable

    def define(self, ctx: Context, *operands: Any) -> Value | Sequence[Value]:
        return self.op.define(ctx, *operands)

    def vjp(self, ctx: Context, grad: Any, *operands: Any) -> Sequence[Value | None]:
        return self.op.vjp(ctx, grad, *operands)


class Vjp(Composite):
    """The gradients of the `wanted` operands of `op`. Its own operands are the gradient of each of
    `op`'s outputs, or None, and then `op`'s operands.

    Its definition is `op`'s gradient rule. Like any composite op it therefore has a rule of its
    own, which is how gradients nest.
    """

    numbers = narrow = True
    widens_in_vjp = False  # `_rule` does it

    def __init__(self, op: Op, wanted: Sequence[int]) -> None:
        self.op, self.wanted = op, wanted
        self.name, self.outputs, self.random = f"{op.name}_grad", len(wanted), op.random
        self.draws, self.scopes = op.draws, op.scopes
        self.mutable = tuple(op.outputs + i for i in getattr(op, "mutable", ()))

    @property
    def random_source(self) -> Op:
        return self.op.random_source

    def has_gradient(self, position: int) -> bool:
        return position < self.op.outputs or self.op.has_gradient(position - self.op.outputs)

    def infer(self, *operands: Any) -> list[Spec]:
        return [operands[self.op.outputs + position].spec for position in self.wanted]

    def define(self, ctx: Context, *operands: Any) -> list[Value]:
        count = self.op.outputs
        grads = [g if _is_float_tensor(g) and not _is_zeros(g) else None for g in operands[:count]]
        given = operands[count:]
        rule: dict[int, Value | None] = {}
        if any(g is not None for g in grads):
            if self.op.widens_in_vjp:
                grads = [g if g is None else _widened(g) for g in grads]
            rule.update(enumerate(self._rule(ctx, grads[0] if count == 1 else grads, given)))
        results: list[Value] = []
        for position in self.wanted:
            x = given[position]
            value = rule.get(position) if _is_float_tensor(x) else None
            op = GradientFor(f"the gradient of {self.op.name} for operand {position}")
            results.append(apply(op, value, x, optional=(0,)))
        return results

    def _rule(self, ctx: Context, grad: Any, given: Sequence[Any]) -> Sequence[Value | None]:
        operands = list(given)
        tensors = [x.tensor if isinstance(x, Operand) else x for x in given]
        widens = self.op.widens_in_vjp
        casts = widening_casts(self.op, tensors) if widens else self.op.casts(tensors)
        for position, dtype in casts.items():
            operands[position] = cast(operands[position], dtype)
        needs = tuple([position in self.wanted for position in range(len(given))])
        return self.op.vjp(ctx.nested(self.op, needs), grad, *operands)


def backpropagate(
    outputs: Sequence[Value], seeds: Sequence[Value | None], inputs: Sequence[Value]
) -> list[Value | None]:
    """Reverse-mode differentiation of values, into values. Each seed is the gradient of its output,
    with that output's shape and dtype. An input that no gradient reaches gets None."""
    order = reachable(outputs)
    flows = set(map(id, inputs))
    for value in order:
        if _flowing_operands(value, flows):
            flows.add(id(value))

    sums: dict[int, Value] = {}
    by_output: dict[int, dict[int, Value]] = {}  # for the nodes that have several outputs

    def add(value: Value, grad: Value) -> None:
        earlier = sums.get(id(value))
        sums[id(value)] = grad if earlier is None else apply(AddGradients(), earlier, grad)

    for output, seed in zip(outputs, seeds):
        if seed is not None:
            add(output, seed)
    for value in reversed(order):
        op, wanted = value.op, _flowing_operands(value, flows)
        grads = {0: sums[id(value)]} if id(value) in sums else by_output.get(id(value))
        if op is None or grads is None or not wanted:
            continue
        if isinstance(op, Output):
            by_output.setdefault(id(value.inputs[0]), {})[op.index] = grads[0]
            continue
        upstream = [grads.get(index) for index in range(op.outputs)]
        for position, grad in zip(wanted, _operand_gradients(value, op, upstream, wanted)):
            if grad is not None:
                add(value.inputs[position], grad)
    return [sums.get(id(value)) for value in inputs]


def _operand_gradients(
    node: Value, op: Op, upstream: list[Value | None], wanted: list[int]
) -> Sequence[Value | None]:
    if isinstance(op, BuildsGradients):
        return op.gradients(node, upstream, wanted)
    if type(op).vjp is Op.vjp:
        raise GraphError(f"{node.name}: the op has neither a definition nor a vjp")
    seeds = [Literal(None) if grad is None else grad for grad in upstream]
    gradient = Value(Vjp(op, wanted), (*seeds, *node.inputs), f"{node.name}_grad")
    gradient.scope = node.scope  # so that both are in the same mode
    return outputs_of(gradient)


def _flowing_operands(value: Value, flows: set[int]) -> list[int]:
    """The positions through which the node passes a gradient on to one of the `flows`."""
    op = value.op
    if op is None or not op.differentiable:
        return []
    return [i for i, x in enumerate(value.inputs) if id(x) in flows and op.has_gradient(i)]


def _as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, tuple | list) else [items]


def _as_operands(items: Sequence[Any]) -> list[Any]:
    return [Operand(x) if isinstance(x, Tensor) else x for x in items]


def _widened(x: Operand) -> Operand:
    return x if widened(x.dtype) == x.dtype else cast(x, widened(x.dtype))


def _is_float_tensor(operand: Any) -> bool:
    return isinstance(operand, Operand) and is_float(operand.dtype)


def _is_zeros(operand: Operand) -> bool:
    return isinstance(operand.tensor, Zeros)
