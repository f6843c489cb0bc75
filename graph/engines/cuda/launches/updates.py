"""The kernels that go over a list of tensors. The tuples here fill the structs of updates.cu."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from graph.engines.cuda.lowering import CONSTANTS, Lowering, ceil_div, floats_of
from graph.engines.dtypes import DTYPE_TABLE, FLOAT64
from graph.engines.tensor import Tensor

Tensors = Sequence[Tensor]
_MAX_ENTRIES, _CHUNK = CONSTANTS["MULTI_TENSOR_MAX"], CONSTANTS["MULTI_TENSOR_CHUNK"]


class _Entry(NamedTuple):
    flag: bool
    source: Tensor
    target: Tensor | None = None
    step_dtype: int = 0
    step: Tensor | None = None
    master: Tensor | None = None
    first_moment: Tensor | None = None
    second_moment: Tensor | None = None
    largest_second_moment: Tensor | None = None


def _tensor_lists(entries: Sequence[_Entry]) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """For each grid, its number of blocks and its TensorList."""
    for start in range(0, len(entries), _MAX_ENTRIES):
        blocks, structs = 0, []
        for flag, source, target, *rest in entries[start : start + _MAX_ENTRIES]:
            structs.append((blocks, source.size, flag, floats_of(source), floats_of(target), *rest))
            blocks += ceil_div(source.size, _CHUNK)
        padding = bytes(CONSTANTS["MULTI_TENSOR_ENTRY_BYTES"] * (_MAX_ENTRIES - len(structs)))
        yield blocks, (len(structs), *structs, padding)


def accumulate(to: Lowering, targets: Tensors, sources: Tensors, adds: Sequence[bool]) -> None:
    entries = [*map(_Entry, adds, sources, targets)]
    for blocks, tensor_list in _tensor_lists(entries):
        to.blocks("updates.accumulate", targets[0].dtype, blocks, tensor_list)


def sum_squares(to: Lowering, total: Tensor, tensors: Tensors) -> None:
    partials, done = to.scratch((sum(ceil_div(t.size, _CHUNK) for t in tensors),), FLOAT64), 0
    for blocks, tensor_list in _tensor_lists([_Entry(False, t) for t in tensors]):
        to.blocks(
            "updates.sum_squares", FLOAT64, blocks, tensor_list, partials.narrow(0, done, blocks)
        )
        done += blocks
    to.rows("updates.add_chunks", FLOAT64, (1, done), total, partials, done)


def _update(
    to: Lowering,
    kernel: str,
    moments: Iterable[Sequence[Any]],
    parameters: Tensors,
    masters: Sequence[Tensor | None],
    steps: Tensors,
    grads: Tensors,
    hyper: Tensor,
    squares: Tensor | None,
    decays: Sequence[bool],
    **flags: bool,
) -> None:
    dtypes = [DTYPE_TABLE[step.dtype].id for step in steps]
    entries = [*map(_Entry, decays, grads, parameters, dtypes, steps, masters, *moments)]
    for blocks, tensor_list in _tensor_lists(entries):
        to.blocks("updates.count_step", grads[0].dtype, 1, tensor_list)
        to.blocks(kernel, grads[0].dtype, blocks, tensor_list, hyper, squares, *flags.values())


def adamw(
    to: Lowering, m: Tensors, v: Tensors, max_v: Sequence[Tensor | None], **rest: Any
) -> None:
    _update(to, "updates.adamw", (m, v, max_v), **rest)


def sgd(to: Lowering, buffers: Sequence[Tensor | None], **rest: Any) -> None:
    _update(to, "updates.sgd", (buffers,), **rest)


LOWERINGS = [accumulate, sum_squares, adamw, sgd]
