"""A grid's arguments as the device takes them: packed fields, places in its pages, a pipeline."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from arena.devices.wgpu.adapter import Adapter, Buffer, Dispatch
from arena.devices.wgpu.regions import pieces_of
from graph.engines.memory import extent
from graph.engines.tensor import Tensor
from graph.engines.wgpu import shader
from graph.engines.wgpu.lowering import Grid, fitted
from graph.engines.wgpu.shader import Form, Signature


class Span(NamedTuple):
    """The addresses that an operand touches, and that of its first element."""

    start: int
    stop: int
    first: int

    def moved(self, by: int) -> Span:
        return Span(self.start + by, self.stop + by, self.first + by)


class Packed:
    """A grid, with all that does not depend on addresses worked out. The `buffer` of each of its
    tensors is only a key, for which a launch gives an address."""

    def __init__(self, grid: Grid, threads: int) -> None:
        self.groups = grid.groups
        tensors, absent, macros = {}, [], [("THREADS", str(threads))]
        fields = [_field("threads", grid.threads or 0)]
        for name, it in grid.arguments.items():
            if name.isupper():
                macros.append((name, str(it).lower() if type(it) is bool else str(it)))
            elif it is None:
                absent.append(name)
            elif isinstance(it, Tensor):
                tensors[name] = it
            else:
                fields.append(_field(name, it))
        fields.sort(key=lambda field: -len(field[2]))  # so that none needs padding
        self.fields = b"".join([it[2] for it in fields])
        self.spans = [(t.buffer, _span(t)) for t in tensors.values()]
        self.itemsizes = [t.dtype.itemsize for t in tensors.values()]
        self.signature = Signature(
            grid.function,
            grid.threads is None,
            tuple([(name, _name_of(t.dtype)) for name, t in tensors.items()]),
            tuple(absent),
            tuple([field[:2] for field in fields]),
            tuple(macros),
        )


class Placed:
    """A grid whose tensors have addresses."""

    def __init__(self, grid: Packed, spans: Sequence[Span], fault: int) -> None:
        self.grid, self.spans, self.fault = grid, spans, fault
        self.pieces = [pieces_of(start, stop - start) for start, stop, _ in spans]
        self.pages: dict[int, Buffer] = {
            span.start + it.start - it.offset: it.buffer
            for span, pieces in zip(spans, self.pieces)
            for it in pieces
        }
        """The pages that it touches, by their addresses."""

    def arguments(self, first_pages: Sequence[int] = ()) -> bytes:
        """All of `args` but `first_group`, in the order of `Form.fields`."""
        starts = [
            (pieces[0].offset + first - start) // size if pieces else 0
            for (start, _, first), pieces, size in zip(self.spans, self.pieces, self.grid.itemsizes)
        ]
        numbers = self.fault, *starts, *first_pages
        return self.grid.fields + struct.pack(f"{len(numbers)}I", *numbers)


def dispatches(
    adapter: Adapter, form: Form, pages: tuple[Buffer, ...], groups: int, at: Callable[[int], bytes]
) -> list[Dispatch]:
    """Cuts a grid into dispatches within the adapter's limit of workgroups. `at(first)` gives the
    arguments of the dispatch that starts at workgroup `first`."""
    pipeline, most = _pipeline(adapter, form, len(pages)), adapter.limits.groups
    firsts = range(0, groups, most)
    return [Dispatch(pipeline, pages, at(first), min(most, groups - first)) for first in firsts]


@cache
def _pipeline(adapter: Adapter, form: Form, bindings: int) -> Any:
    # GPUs may flush subnormals, and the software drivers do not.
    return adapter.pipeline(shader.source(form, unflushed=not adapter.software), bindings)


@cache
def _name_of(dtype: np.dtype) -> str:
    return dtype.name  # which takes NumPy several microseconds


def _span(t: Tensor) -> Span:
    """The span of a tensor, counted from the start of its buffer."""
    return Span(*extent(t), t.offset * t.dtype.itemsize) if t.size else Span(0, 0, 0)


def _field(name: str, value: Any) -> tuple[str, str, bytes]:
    """A field of `args`: its name, its WGSL type and its bytes."""
    if isinstance(value, np.generic):
        return name, {"i": "I64", "f": "F64"}[value.dtype.kind], value.tobytes()
    if isinstance(value, float):
        with np.errstate(all="ignore"):  # one that is out of range rounds as it does in C
            return name, "f32", np.float32(value).tobytes()
    if isinstance(value, tuple):
        kind, count = ("vec4i", 4) if len(value) <= 4 else ("Axes", 8)
        padding = [0] * (count - len(value))
        return name, kind, struct.pack(f"{count}i", *map(fitted, value), *padding)
    return name, "i32", struct.pack("i", fitted(value))
