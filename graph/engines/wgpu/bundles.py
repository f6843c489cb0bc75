"""Many independent grids in one dispatch. Its uniform is a table of their arguments, in which each
workgroup looks up its own. There an operand's page is a number like any other, so the pipeline
does not depend on where the operands lie."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from functools import cache

from arena.devices.wgpu.adapter import ARGUMENT_BYTES, Adapter, Buffer, Dispatch
from arena.devices.wgpu.regions import ALIGNMENT
from graph.engines.gpu.lowering import ceil_div, power_of_two
from graph.engines.wgpu.arguments import Placed, dispatches
from graph.engines.wgpu.lowering import fitted
from graph.engines.wgpu.shader import Form, Signature

# An access may test every page, so a dispatch takes no further grid that would bring it past this
# many. Its pages are padded to a power of two, which leaves few pipelines.
_LEAST_PAGES, _MOST_PAGES = 4, 8
_HEADER = struct.Struct("2i8x")  # the dispatch's first workgroup, and the count of its grids


class Bundler:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._limits = adapter, adapter.limits
        self._padding: list[Buffer] = []  # WebGPU lets no buffer fill two writable bindings

    def dispatches(self, grids: Sequence[Placed]) -> list[Dispatch]:
        """No grid may touch more pages than the adapter binds."""
        return [it for run, pages in self._runs(grids) for it in self._over(run, pages)]

    def _runs(self, grids: Sequence[Placed]) -> Iterator[tuple[list[Placed], dict[int, Buffer]]]:
        """Divides the grids into runs that can share their bindings, each with its pages."""
        run: list[Placed] = []
        pages: dict[int, Buffer] = {}
        for grid in grids:
            if run and len(pages | grid.pages) > min(_MOST_PAGES, self._limits.bindings):
                yield run, pages
                run, pages = [], {}
            run.append(grid)
            pages |= grid.pages
        if run:
            yield run, pages

    def _over(self, run: list[Placed], pages: dict[int, Buffer]) -> Iterator[Dispatch]:
        count = min(max(power_of_two(len(pages)), _LEAST_PAGES), self._limits.bindings)
        while len(self._padding) < count - len(pages):
            self._padding.append(self._adapter.buffer(ALIGNMENT, self))
        # In the order of their addresses, so that an operand goes on from one page into the next.
        buffers = (*[pages[at] for at in sorted(pages)], *self._padding)[:count]
        numbers, every = {it: n for n, it in enumerate(buffers)}, tuple(range(count))

        alike: dict[Signature, list[tuple[bytes, int]]] = {}
        for it in run:
            packed = it.arguments([numbers[own[0].buffer] if own else 0 for own in it.pieces])
            alike.setdefault(it.grid.signature, []).append((packed, it.grid.groups))
        for signature, rows in alike.items():
            stride = ceil_div(len(rows[0][0]) + 4, 16) * 16  # with `first_group`, as WGSL aligns it
            room = (ARGUMENT_BYTES - _HEADER.size) // stride
            form = Form(signature, (every,) * len(signature.tensors), bundled=room)
            for at in range(0, len(rows), room):
                yield from self._table(form, buffers, rows[at : at + room], stride)

    def _table(
        self, form: Form, pages: tuple[Buffer, ...], rows: list[tuple[bytes, int]], stride: int
    ) -> list[Dispatch]:
        table, groups = bytearray(), 0
        for packed, own in rows:
            table += (packed + struct.pack("i", groups)).ljust(stride, b"\0")
            groups = fitted(groups + own)
        return dispatches(
            self._adapter, form, pages, groups, lambda first: _HEADER.pack(first, len(rows)) + table
        )


bundler_of = cache(Bundler)
