"""A grid's arguments as the device takes them: places in its pages, packed fields, a pipeline."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from arena.devices.wgpu.adapter import Adapter, Buffer, Dispatch
from arena.devices.wgpu.regions import Piece, pieces_of
from graph.engines.tensor import Tensor
from graph.engines.wgpu import shader
from graph.engines.wgpu.lowering import Grid, fitted
from graph.engines.wgpu.shader import Form, Operand

Field = tuple[str, str, bytes]  # its name, its type and its value
Binder = Callable[[str, list[Piece]], tuple[tuple[int, ...], list[Field]]]
"""From an operand's name and pieces to its bindings, and fields that describe them."""


class Span(NamedTuple):
    """The addresses that an operand touches, and that of its first element."""

    start: int
    stop: int
    first: int


class Placed:
    """A grid whose tensors have addresses. An empty one has no span."""

    def __init__(self, grid: Grid, spans: dict[str, Span]) -> None:
        self.grid, self.spans = grid, spans
        self.pieces = {name: pieces_of(it.start, it.stop - it.start) for name, it in spans.items()}
        self.pages: dict[int, Buffer] = {
            spans[name].start + it.start - it.offset: it.buffer
            for name, pieces in self.pieces.items()
            for it in pieces
        }
        """Those that it touches, by their addresses."""

    def packed(self, bind: Binder, threads: int) -> tuple[Form, bytes]:
        """Its form, and all of `args` but the last field, which is `first_group`."""
        operands, fields, macros = [], [], [("THREADS", str(threads))]
        for name, it in self.grid.arguments.items():
            if name.isupper():
                macros.append((name, str(it).lower() if type(it) is bool else str(it)))
            elif it is None:
                operands.append(Operand(name, "float32", None))
            elif isinstance(it, Tensor):
                pieces, size, start = self.pieces.get(name, []), it.dtype.itemsize, 0
                if pieces:
                    start = pieces[0].offset + self.spans[name].first - self.spans[name].start
                bindings, own = bind(name, pieces)
                operands.append(Operand(name, _name_of(it.dtype), bindings))
                fields += [field(f"{name}_start", start // size), *own]
            else:
                fields.append(field(name, it))
        fields.append(field("threads", self.grid.threads or 0))
        fields.sort(key=lambda field: -len(field[2]))  # so that none needs padding
        types = (*[field[:2] for field in fields], ("first_group", "i32"))
        by_groups = self.grid.threads is None
        form = Form(self.grid.function, by_groups, tuple(operands), types, tuple(macros))
        return form, b"".join([it[2] for it in fields])


def dispatches(
    adapter: Adapter, form: Form, pages: tuple[Buffer, ...], groups: int, at: Callable[[int], bytes]
) -> list[Dispatch]:
    """`at` gives the arguments of the one that starts at some workgroup."""
    pipeline, most = _pipeline(adapter, form), adapter.limits.groups
    firsts = range(0, groups, most)
    return [Dispatch(pipeline, pages, at(first), min(most, groups - first)) for first in firsts]


@cache
def _pipeline(adapter: Adapter, form: Form) -> Any:
    # GPUs may flush subnormals, and the software drivers do not.
    text = shader.source(form, unflushed=not adapter.software)
    return adapter.pipeline(text, len({page for it in form.operands for page in it.bindings or ()}))


@cache
def _name_of(dtype: np.dtype) -> str:
    return dtype.name  # which takes NumPy several microseconds


def field(name: str, value: Any) -> Field:
    if isinstance(value, np.generic):
        return name, {"i": "I64", "f": "F64"}[value.dtype.kind], value.tobytes()
    if isinstance(value, float):
        with np.errstate(all="ignore"):  # one that is out of range rounds as it does in C
            return name, "f32", np.float32(value).tobytes()
    if isinstance(value, tuple):
        kind, count = ("vec4i", 4) if len(value) <= 4 else ("Axes", 8)
        return (
            name,
            kind,
            struct.pack(f"{count}i", *map(fitted, value), *[0] * (count - len(value))),
        )
    return name, "i32", struct.pack("i", fitted(value))
