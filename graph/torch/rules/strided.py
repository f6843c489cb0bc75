"""Views that only strides can describe, and copies of a tensor with a view of it replaced."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from graph import ops
from graph.core.context import Context
from graph.core.expansion import Operand, full
from graph.core.gradients import SparseGradient, ViewGradient
from graph.core.leaves import apply
from graph.core.op import Op
from graph.core.value import Value
from graph.engines.dtypes import INT64, is_float
from graph.engines.tensor import Spec, Tensor
from graph.ops.take import SliceGradients
from graph.torch.errors import Unsupported
from graph.torch.ir.footprints import Footprint, footprint_of, positions_of
from graph.torch.ir.program import SOURCE, WRITE_VIEW, Var, View
from graph.torch.ir.schemas import aten, prims
from graph.torch.lower.lowering import Lowering
from graph.torch.lower.operands import cast, constant_operand
from graph.torch.lower.table import rule
from graph.torch.rules.views import expanded, reshaped


class Read(Op):
    """A footprint of its operand, as a view."""

    name = "as_strided"
    narrow = True

    def __init__(self, footprint: Footprint) -> None:
        self.footprint = footprint

    def infer(self, x: Tensor) -> Spec:
        return Spec(self.footprint.shape, x.dtype)

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return self.footprint.within(ctx, x)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[SparseGradient]:
        footprint, spec = self.footprint, ctx.inputs[0]
        if not footprint.repeats:
            return (ViewGradient(spec, grad, partial(footprint.within, ctx), footprint.span),)
        positions = ctx.empty((prod(spec.shape),), INT64)
        ctx.launch("arange", (positions,), (), (0, 1))
        return (
            SliceGradients(spec, (1, positions.size, 1), footprint.within(ctx, positions), grad),
        )

    def vjp(self, ctx: Context, grad: Operand, x: Operand) -> tuple[Value]:
        zeros, flat = full((x.size,), grad.dtype, 0), grad.reshape(grad.size)
        return (ops.scatter_add(zeros, 0, self.positions(), flat).reshape(x.shape),)

    def positions(self) -> Value:
        """Those of the footprint's elements in the flattened operand, along one axis."""
        everything = ops.arange(prod(self.footprint.whole)).reshape(self.footprint.whole)
        return apply(self, everything).reshape(self.footprint.size)


class Write(Op):
    """A copy of its first operand, with each of the others in a footprint. No element is in two."""

    name = "write"
    narrow = True

    def __init__(self, footprints: Sequence[Footprint]) -> None:
        self.footprints = footprints
        self._covers = sum(it.size for it in footprints) == prod(footprints[0].whole)

    def infer(self, x: Tensor, *values: Tensor) -> Spec:
        return x.spec

    def forward(self, ctx: Context, x: Tensor, *values: Any) -> Tensor:
        out = ctx.empty(*x.spec) if self._covers else ctx.copy(ctx.empty(*x.spec), x)
        for footprint, value in zip(self.footprints, values):
            if footprint.size:
                ctx.copy(footprint.within(ctx, out), value)
        return out

    def backward(self, ctx: Context, grad: Tensor) -> list[Tensor | None]:
        if not is_float(grad.dtype):
            return []
        if not all(it.box for it in self.footprints):
            grad = ctx.contiguous(grad)
        dx = None
        if ctx.needs[0] and self._covers:
            dx = ctx.full((), grad.dtype, 0).broadcast(grad.shape)
        elif ctx.needs[0]:
            dx = self.forward(ctx, grad, *[0] * len(self.footprints))
        return [dx, *[it.within(ctx, grad) for it in self.footprints]]

    def vjp(self, ctx: Context, grad: Operand, *operands: Operand) -> list[Value]:
        zeros = [full(it.shape, grad.dtype, 0) for it in self.footprints]
        return [apply(self, grad, *zeros), *[apply(Read(it), grad) for it in self.footprints]]


def _view_in(lowering: Lowering, op: Any) -> tuple[Var, View]:
    """The first operand of the running call, and the view op with the call's arguments."""
    x, *rest = [it for name, it in lowering.call.args.items() if name != "src"]
    return x, View(op, dict(zip([it.name for it in op._schema.arguments], [SOURCE, *rest])), 0)


def _inside(footprint: Footprint | None) -> Footprint:
    if footprint is None or (footprint.size and footprint.last >= prod(footprint.whole)):
        raise Unsupported("its strides reach outside its tensor")
    return footprint


def _reads(op: Any, *others: Any) -> None:
    @rule(op, *others)
    def read(
        x: Operand,
        lowering: Lowering,
        offset: Any = None,
        dim1: Any = None,
        dim2: Any = None,
        dimension: Any = None,
        size: Any = None,
        step: Any = None,
        stride: Any = None,
        storage_offset: Any = None,
    ) -> Value:
        """PyTorch works out what the arguments mean."""
        var, view = _view_in(lowering, op)
        return apply(Read(_inside(footprint_of(var, [view]))), x)


def _replaces(op: Any, *scatters: Any) -> None:
    @rule(*scatters)
    def replace(
        x: Operand,
        src: Operand,
        lowering: Lowering,
        dim: Any = None,
        index: Any = None,
        start: Any = None,
        end: Any = None,
        step: Any = None,
        offset: Any = None,
        dim1: Any = None,
        dim2: Any = None,
        size: Any = None,
        stride: Any = None,
        storage_offset: Any = None,
    ) -> Value:
        var, view = _view_in(lowering, op)
        if op is aten.as_strided.default and var.requires_grad:
            raise Unsupported("PyTorch's gradient for its first operand is not the derivative")
        return _written(x, cast(src, x.dtype), _inside(footprint_of(var, [view])))


_reads(aten.diagonal.default, aten.diagonal_copy.default)
_reads(aten.unfold.default, aten.unfold_copy.default)
_reads(aten.as_strided.default, prims.as_strided.default)
_replaces(aten.slice.Tensor, aten.slice_scatter.default)
_replaces(aten.select.int, aten.select_scatter.default)
_replaces(aten.diagonal.default, aten.diagonal_scatter.default)
_replaces(aten.as_strided.default, aten.as_strided_scatter.default)


def _written(x: Operand, value: Operand, footprint: Footprint) -> Value:
    if footprint.repeats:
        return _written_at(x, Read(footprint).positions(), value)
    return apply(Write([footprint]), x, value)


def _written_at(x: Operand, positions: Value, value: Operand) -> Value:
    return ops.scatter(x.reshape(x.size), 0, positions, value.reshape(value.size)).reshape(x.shape)


@rule(WRITE_VIEW)
def write_view(x: Operand, values: list[Operand], views: Any, lowering: Lowering) -> Value:
    var, views = lowering.call.args["x"], lowering.call.args["views"]
    footprints: list[Any] = [footprint_of(var, it) for it in views]
    if len(values) > 1:
        return apply(Write(footprints), x, *values)
    (value,), (footprint,) = values, footprints
    if footprint is None:
        return _written_at(x, constant_operand(positions_of(var, views[0]).flatten()), value)
    if footprint.size != x.size or footprint.repeats:
        return _written(x, value, footprint)
    order = sorted(range(value.ndim), key=lambda axis: -footprint.strides[axis])
    return reshaped(ops.transpose(value, order), x.shape)


@rule(aten.diag_embed.default)
def diag_embed(
    x: Operand, offset: int, dim1: int, dim2: int, result: Var, lowering: Lowering
) -> Value:
    zeros = cast(expanded(cast(0, x.dtype), result.shape), x.dtype)
    return _written(
        zeros, x, _inside(footprint_of(result, [_view_in(lowering, aten.diagonal.default)[1]]))
    )
