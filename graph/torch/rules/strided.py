"""Views that only strides can describe, and copies of a tensor with a view of it replaced."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any

from graph import ops
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.value import Value
from graph.torch.errors import Unsupported
from graph.torch.footprints import Footprint, Read, Write, footprint_of, positions_of
from graph.torch.operands import cast, constant_operand
from graph.torch.program import SOURCE, WRITE_VIEW, Var, View
from graph.torch.rules.views import expanded, reshaped
from graph.torch.table import aten, prims, rule

if TYPE_CHECKING:
    from graph.torch.lowering import Lowering


def _view_in(lowering: Lowering, op: Any) -> tuple[Var, View]:
    """The first operand of the running call, and the view op with the call's arguments."""
    assert lowering.call is not None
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
    assert lowering.call is not None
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
