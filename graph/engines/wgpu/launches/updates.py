"""The kernels that go over a list of tensors. Each tensor has a grid of its own, in a bundle."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from graph.engines.dtypes import FLOAT32, FLOAT64, widened
from graph.engines.gpu.lowering import ceil_div
from graph.engines.tensor import Tensor
from graph.engines.wgpu import library
from graph.engines.wgpu.lowering import Lowering
from graph.engines.wgpu.shader import TYPES

Tensors = Sequence[Tensor]
Optionals = Sequence[Tensor | None]
_TURNS = 8  # elements for each thread, which finds its grid and loads its factors only once
_MAX_FACTORS = 9  # the fields of pk_adamw_factors, which has more than pk_sgd_factors
_MAX_SLICE = 1 << 22  # elements


def _slices(to: Lowering, size: int, **tensors: Tensor | None) -> Iterator[dict[str, Any]]:
    """The arguments for each slice of contiguous tensors of one size. They include its `size`.

    A slice is a small part of a page, so that a grid can bind those of all its tensors. It is whole
    chunks of a sum, so that the cuts change no bit."""
    chunk = library.constant("PK_SUM_CHUNK")
    most = max(min(to.page_bytes // 32, _MAX_SLICE) // chunk, 1) * chunk
    for start in range(0, size, most):
        n = min(most, size - start)
        yield {"size": n} | {
            name: t and Tensor(t.buffer, t.offset + start, (n,), (1,), t.dtype)
            for name, t in tensors.items()
        }


def _each_element(
    to: Lowering, function: str, tensors: Mapping[str, Any], size: int, **arguments: Any
) -> None:
    for own in _slices(to, size, **tensors):
        groups = ceil_div(own["size"], _TURNS * to.group_size)
        to.groups(function, groups, **own, **arguments, TURNS=_TURNS)


def accumulate(to: Lowering, targets: Tensors, sources: Tensors, adds: Sequence[bool]) -> None:
    with to.bundle():
        for target, source, add in zip(targets, sources, adds):
            _each_element(to, "accumulate", {"out": target, "x": source}, target.size, adds=add)


def sum_squares(to: Lowering, total: Tensor, tensors: Tensors) -> None:
    """Each level leaves one sum for each chunk of the level before."""
    term, chunk = "square_of", library.constant("PK_SUM_CHUNK")
    while True:
        slices = [own for t in tensors for own in _slices(to, t.size, x=t)]
        slices = slices or [{"size": 0, "x": total}]
        counts = [max(ceil_div(own["size"], chunk), 1) for own in slices]
        sums = total if counts == [1] else to.scratch((sum(counts),), FLOAT64)
        with to.bundle():
            done = 0
            for own, count in zip(slices, counts):
                out = total if sums is total else sums.narrow(0, done, count)
                kind = TYPES[widened(own["x"].dtype).name]
                to.groups("sum_chunk", count, **own, out=out, TERM=f"{term}_{kind}")
                done += count
        if sums is total:
            return
        tensors, term = [sums], "term_of"


def _update(
    to: Lowering,
    rule: str,
    moments: Mapping[str, Optionals],
    parameters: Tensors,
    masters: Optionals,
    steps: Tensors,
    grads: Tensors,
    hyper: Tensor,
    squares: Tensor | None,
    decays: Sequence[bool],
    **flags: bool,
) -> None:
    table = to.scratch((len(parameters), _MAX_FACTORS), FLOAT32)
    factors = [table.narrow(0, i, 1) for i in range(len(parameters))]
    # Float64 is slow to compile, so clipping does not get a pipeline of its own.
    shared = {"hyper": hyper, "squares": squares or hyper, "clips": squares is not None, **flags}
    with to.bundle():
        for step, own, decay in zip(steps, factors, decays):
            t = TYPES[step.dtype.name]
            macros = {"RAISED": f"formula_add_{t}(load_count(0), cast_i64_to_{t}(I64(1u, 0u)))"}
            macros["AS_INTEGER"] = f"cast_{t}_to_i64"
            to.threads(
                f"{rule}_factors", 1, count=step, factors=own, decays=decay, **shared, **macros
            )
    with to.bundle():
        for i, p in enumerate(parameters):
            tensors = {"parameter": p, "master": masters[i], "grad": grads[i]}
            tensors |= {name: it[i] for name, it in moments.items()}
            _each_element(to, rule, tensors, p.size, factors=factors[i])


def adamw(to: Lowering, m: Tensors, v: Tensors, max_v: Optionals, **rest: Any) -> None:
    _update(to, "adamw", {"m": m, "v": v, "max_v": max_v}, **rest)


def sgd(to: Lowering, buffers: Optionals, **rest: Any) -> None:
    _update(to, "sgd", {"buffer": buffers}, **rest)


LOWERINGS = [accumulate, sum_squares, adamw, sgd]
