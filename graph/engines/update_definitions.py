"""Definitions of the kernels that belong to no op, for an engine that has only the primitives.

Each gives the primitive launches that do the work of one launch of its kernel. The definition
of an optimizer's kernel is that optimizer's `update`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT64, widened
from graph.engines.launch import Launch, running_definition
from graph.engines.modes import ReduceKind
from graph.engines.program import single
from graph.engines.tensor import Shape, Tensor

Temporary = Callable[[Shape], Tensor]  # allocates a float64 tensor
_SUM = ReduceKind.SUM, 1.0


def supported(engine: Engine, launches: Iterable[Launch]) -> list[Launch]:
    """The launches, with each that the engine lacks replaced by its definition. Every temporary is
    allocated before this returns, so running out of memory cannot leave an update half done."""
    return [part for launch in launches for part in _expanded(engine, launch)]


def launch_now(engine: Engine, launch: Launch) -> None:
    """Runs a launch that writes no lasting state, by its definition if need be."""
    for part in _expanded(engine, launch):
        token = running_definition.set(part.definition)
        try:
            engine.launch(part.kernel, part.outs, part.ins, part.params)
        finally:
            running_definition.reset(token)


def _expanded(engine: Engine, launch: Launch) -> Iterator[Launch]:
    kernel, label = launch.kernel, launch.label
    if kernel not in DEFINITIONS or engine.supports(kernel, widened(launch.outs[0].dtype)):
        yield launch
        return
    engine.fallbacks.add(f"{kernel} ran by its definition")
    for part in DEFINITIONS[kernel](launch, lambda n: engine.memory.empty(n, FLOAT64, label)):
        yield replace(part, label=label, phase=launch.phase, definition=kernel)


def _view(tensor: Tensor, shape: Shape) -> Tensor:
    view = tensor.view(shape)
    assert view is not None, "these kernels take contiguous tensors"
    return view


def _elements(vector: Tensor) -> list[Tensor]:
    return [_view(vector.narrow(0, i, 1), ()) for i in range(vector.size)]


def _map(formula: str | None, out: Tensor, *ins: Tensor) -> Launch:
    return Launch("map", (out,), ins, (single(formula, out.dtype, (None,) * len(ins)),))


def _accumulate(launch: Launch, temporary: Temporary) -> Iterator[Launch]:
    for to, source, adds in zip(launch.outs, launch.ins, launch.params):
        yield _map("add", to, to, source) if adds else _map(None, to, source)


def _sum_squares(launch: Launch, temporary: Temporary) -> Iterator[Launch]:
    def total(out: Tensor, x: Tensor) -> Launch:
        return Launch("reduce", (_view(out, (1, 1)),), (_view(x, (1, x.size, 1)),), _SUM)

    sums = temporary((len(launch.ins),))
    for x, out in zip(launch.ins, _elements(sums)):
        squares = temporary(x.shape)
        yield _map("square", squares, x)
        yield total(out, squares)
    yield total(launch.outs[0], sums)


DEFINITIONS: dict[str, Callable[[Launch, Temporary], Iterator[Launch]]] = {
    "accumulate": _accumulate,
    "sum_squares": _sum_squares,
}
