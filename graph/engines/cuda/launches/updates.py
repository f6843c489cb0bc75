"""The kernels that go over a list of tensors. The tuples here fill the structs of updates.cu."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from graph.engines.cuda.lowering import CONSTANTS, THREADS, Lowering, floats_of
from graph.engines.dtypes import BOOL, DTYPE_TABLE, FLOAT64
from graph.engines.gpu.lowering import ceil_div
from graph.engines.tensor import Tensor

Tensors = Sequence[Tensor]
_MAX_ENTRIES, _ENTRY_BYTES = CONSTANTS["MULTI_TENSOR_MAX"], CONSTANTS["MULTI_TENSOR_ENTRY_BYTES"]
_SUM_CHUNK = CONSTANTS["SUM_CHUNK"]
_RESIDENT_BLOCKS = 8  # blocks that one multiprocessor runs at once
_MAX_TURNS = 8  # elements for each thread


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


def _chunk(to: Lowering, entries: Sequence[_Entry]) -> int:
    """The elements of one block. A thread takes its own one after another, so it gets several only
    once the GPU is full."""
    threads = to.multiprocessors * _RESIDENT_BLOCKS * THREADS
    turns = sum(entry.source.size for entry in entries) // threads
    return THREADS * min(max(turns, 1), _MAX_TURNS)


def _tensor_lists(
    to: Lowering, entries: Sequence[_Entry], fixed_chunk: int | None = None
) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """For each grid, its number of blocks and its TensorList."""
    for start in range(0, len(entries), _MAX_ENTRIES):
        listed = entries[start : start + _MAX_ENTRIES]
        blocks, structs, chunk = 0, [], fixed_chunk or _chunk(to, listed)
        for flag, source, target, *rest in listed:
            structs.append((blocks, source.size, flag, floats_of(source), floats_of(target), *rest))
            blocks += ceil_div(source.size, chunk)
        padding = bytes(_ENTRY_BYTES * (_MAX_ENTRIES - len(structs)))
        yield blocks, (len(structs), chunk, *structs, padding)


def accumulate(to: Lowering, targets: Tensors, sources: Tensors, adds: Sequence[bool]) -> None:
    entries = [*map(_Entry, adds, sources, targets)]
    for blocks, tensor_list in _tensor_lists(to, entries):
        to.blocks("updates.accumulate", targets[0].dtype, blocks, tensor_list)


def sum_squares(to: Lowering, total: Tensor, tensors: Tensors) -> None:
    partials, done = to.scratch((sum(ceil_div(t.size, _SUM_CHUNK) for t in tensors),), FLOAT64), 0
    for blocks, tensor_list in _tensor_lists(to, [_Entry(False, t) for t in tensors], _SUM_CHUNK):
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
    factors = to.scratch((min(len(entries), _MAX_ENTRIES), _ENTRY_BYTES), BOOL)
    for blocks, tensor_list in _tensor_lists(to, entries):
        dtype, shared = grads[0].dtype, (tensor_list, factors)
        to.blocks(f"{kernel}_factors", dtype, 1, *shared, hyper, squares, *flags.values())
        to.blocks(kernel, dtype, blocks, *shared)


def adamw(
    to: Lowering, m: Tensors, v: Tensors, max_v: Sequence[Tensor | None], **rest: Any
) -> None:
    _update(to, "updates.adamw", (m, v, max_v), **rest)


def sgd(to: Lowering, buffers: Sequence[Tensor | None], **rest: Any) -> None:
    _update(to, "updates.sgd", (buffers,), **rest)


LOWERINGS = [accumulate, sum_squares, adamw, sgd]
