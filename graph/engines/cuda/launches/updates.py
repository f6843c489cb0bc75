"""The kernels that go over many tensors at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from graph.engines.cuda.launches.rows import Tensors, sum_rows
from graph.engines.cuda.lowering import Lowering, ceil_div
from graph.engines.tensor import FLOAT32, FLOAT64, Tensor

_GROUP, _PIECE, _MEMBER_BYTES = 48, 2048, 72  # as in updates.cu


class _Member(NamedTuple):
    flag: int
    source: Tensor
    step: Tensor | None = None
    target: Tensor | None = None
    first_moment: Tensor | None = None
    second_moment: Tensor | None = None
    largest_second_moment: Tensor | None = None


def _groups(members: Sequence[_Member]) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """For each launch, its number of blocks and its Group."""
    for start in range(0, len(members), _GROUP):
        blocks, structs = 0, []
        for member in members[start : start + _GROUP]:
            structs.append((blocks, member.source.size, *member))
            blocks += ceil_div(member.source.size, _PIECE)
        yield blocks, (len(structs), *structs, bytes(_MEMBER_BYTES * (_GROUP - len(structs))))


def accumulate(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    members = [_Member(adds, source, target=out) for adds, source, out in zip(params, ins, outs)]
    for blocks, group in _groups(members):
        to.blocks("updates.accumulate", outs[0].dtype, blocks, group)


def sum_squares(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    partials = to.scratch((sum(ceil_div(t.size, _PIECE) for t in ins), 1), FLOAT64)
    done = 0
    for dtype in (FLOAT32, FLOAT64):
        for blocks, group in _groups([_Member(0, t) for t in ins if t.dtype == dtype]):
            to.blocks("updates.sum_squares", dtype, blocks, group, partials.narrow(0, done, blocks))
            done += blocks
    sum_rows(to, outs[0], partials)


def _update(kernel: str, to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (*grads, hyper, squares), (maximize, *decays) = ins, params
    members = []
    for at, (decay, grad) in enumerate(zip(decays, grads)):
        each = len(outs) // len(grads)
        *state, step = outs[at * each : (at + 1) * each]
        members.append(_Member(decay, grad, step, *state))
    for blocks, group in _groups(members):
        to.blocks("updates.count_step", grads[0].dtype, 1, group)
        to.blocks(kernel, grads[0].dtype, blocks, group, hyper, squares, maximize)


LOWERINGS: dict[str, Callable[..., None]] = {
    "accumulate": accumulate,
    "sum_squares": sum_squares,
    "adamw": partial(_update, "updates.adamw"),
    "sgd": partial(_update, "updates.sgd"),
}
