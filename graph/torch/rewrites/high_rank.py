"""Gets round the limit on a tensor's rank, where only a rearrangement exceeds it, as one that cuts
a video into patches does: a view of many axes, a permutation, and a view of few axes again."""

from __future__ import annotations

from graph.engines.tensor import MAX_RANK
from graph.torch.ir.footprints import Footprint, footprint_of, positions_of
from graph.torch.ir.program import SOURCE, Call, Program, Var, View
from graph.torch.ir.schemas import aten

_RESHAPES = {
    *(aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.clone.default),
    *(aten.flatten.using_ints, aten.unflatten.int, aten.contiguous.default, aten.unsqueeze.default),
}
_VIEWS = {
    *(aten.permute.default, aten.transpose.int, aten.movedim.int, aten.movedim.intlist),
    *(aten.expand.default, aten.select.int, aten.slice.Tensor, aten.unfold.default),
}


def merge_axes(program: Program) -> Program:
    """The program must be specialised."""
    calls = []
    for call in program.calls:
        if _rearranges(call) and call.args["self"].ndim > MAX_RANK >= call.results[0].ndim:
            calls += _at_once(call)
        else:
            calls.append(call)
    return Program(program.inputs, calls, program.outputs).pruned()


def _rearranges(call: Call | None) -> bool:
    return call is not None and (call.op in _RESHAPES or call.op in _VIEWS)


def _at_once(last: Call) -> list[Call]:
    """Calls that go straight from the last tensor of few axes to the result."""
    (result,), views = last.results, list[View]()
    x = result
    while x is result or x.ndim > MAX_RANK:
        if (
            (call := x.call) is None
            or not _rearranges(call)
            or x.requires_grad < result.requires_grad
        ):
            return [last]
        if call.op in _VIEWS:
            views.insert(0, View(call.op, call.args | {"self": SOURCE}, 0))
        elif views:
            views.insert(0, View(aten.reshape.default, {"self": SOURCE, "shape": [*x.shape]}, 0))
        x = call.args["self"]
    if (footprint := footprint_of(x, views)) and len(axes := _merged(footprint)) <= MAX_RANK:
        op, shape = aten.as_strided.default, [n for n, _ in axes]
        args = {"size": shape, "stride": [it for _, it in axes], "storage_offset": footprint.offset}
    else:
        op, shape, table = aten.take.default, [result.size], positions_of(x, views).flatten()
        args = {"index": Var((result.size,), table.dtype, constant=table)}
    elements = Var((*shape,), x.dtype, result.requires_grad)
    return [
        Call(op, {"self": x, **args}, [elements], last.place),
        Call(
            aten.reshape.default, {"self": elements, "shape": [*result.shape]}, [result], last.place
        ),
    ]


def _merged(footprint: Footprint) -> list[tuple[int, int]]:
    """Its sizes and strides, with neighbours that are evenly spaced together as one axis."""
    axes: list[tuple[int, int]] = []
    for n, stride in zip(footprint.shape, footprint.strides):
        if axes and axes[-1][1] == n * stride:
            axes[-1] = axes[-1][0] * n, stride
        elif n != 1:
            axes.append((n, stride))
    return axes
