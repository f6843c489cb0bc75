"""From launches of the kernel table to the device's dispatches."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import Any

from arena import format_size
from arena.devices.wgpu import WgpuDevice
from arena.devices.wgpu.adapter import Buffer, Dispatch
from arena.devices.wgpu.regions import Piece, Region
from graph.engines.dtypes import BOOL
from graph.engines.errors import GraphError
from graph.engines.launch import Launch
from graph.engines.lowering import Fault, address_with
from graph.engines.memory import Memory, address, extent
from graph.engines.status import StatusWord
from graph.engines.tensor import Tensor
from graph.engines.wgpu.arguments import Field, Placed, Span, dispatches
from graph.engines.wgpu.bundles import Bundler
from graph.engines.wgpu.launches import LOWERINGS
from graph.engines.wgpu.lowering import Bundle, Grid, Lowering, fitted


class Dispatches:
    """Those of each launch, and the temporary memory that they use."""

    def __init__(self, device: WgpuDevice) -> None:
        self._queue = device.queue
        self.groups: list[list[Dispatch]] = []
        self.kept: list[object] = []

    def queue(self) -> None:
        self._queue.add([it for group in self.groups for it in group])

    def timed(self) -> list[float]:
        return self._queue.timed(self.groups)


class Launcher:
    def __init__(self, memory: Memory, device: WgpuDevice, status: StatusWord) -> None:
        self._memory, self._device, self._status = memory, device, status
        self._limits, self._bundler = device.adapter.limits, Bundler(device.adapter)

    def lower(self, launch: Launch) -> Lowering:
        lowering = Lowering(self._limits)
        for t in filter(None, (*launch.outs, *launch.ins)):
            start, stop = extent(t)
            fitted(max(t.size, (stop - start) // t.dtype.itemsize))
        LOWERINGS[launch.kernel](lowering, launch.outs, launch.ins, launch.params)
        return lowering

    def prepare(self, launches: Sequence[Launch]) -> Dispatches:
        self._device.queue.check_process()
        batch = Dispatches(self._device)
        for launch in launches:
            lowering, scratch = self.lower(launch), launch.scratch
            if scratch is None and lowering.scratch_bytes:
                scratch = self._memory.empty((lowering.scratch_bytes,), BOOL, "scratch")
                batch.kept.append(scratch)
            place = 0 if scratch is None else address(scratch), self._status.number(launch)
            batch.groups.append([it for grid in lowering.grids for it in self._bound(grid, *place)])
        return batch

    def _bound(self, work: Grid | Bundle, scratch: int, fault: int) -> list[Dispatch]:
        grids = [work] if isinstance(work, Grid) else work
        run = self._each if isinstance(work, Grid) else self._bundler.dispatches
        direct, staged = [], []
        for grid in grids:
            placed = self._placed(grid, scratch, fault)
            if len(placed.pages) <= self._limits.bindings:
                direct.append(placed)
            else:
                before, moved, after = self._staged(placed)
                staged += [*before, *run([moved]), *after]
        return run(direct) + staged

    def _placed(self, grid: Grid, scratch: int, fault: int) -> Placed:
        arguments = {"status": self._status.tensor, **grid.arguments}
        arguments = {name: fault if it is Fault else it for name, it in arguments.items()}
        tensors = {name: it for name, it in arguments.items() if isinstance(it, Tensor)}
        spans = {name: _span(t, scratch) for name, t in tensors.items() if t.size}
        return Placed(grid._replace(arguments=arguments), spans)

    def _staged(self, placed: Placed) -> tuple[list[Dispatch], Placed, list[Dispatch]]:
        """Operands that lie in too many pages are copied together for the grid, and back."""
        runs = _joined(placed.spans.values())
        total, room = sum(stop - start for start, stop in runs), self._limits.buffer_bytes
        if total > self._limits.bindings * room:
            raise GraphError(
                f"its operands span {format_size(total)}, and {self._device.adapter.name} binds at "
                f"most {self._limits.bindings} buffers of {format_size(room)} to a kernel"
            )
        region = Region(self._device.adapter, total)
        copy, at = self._device.queue.moves.copy, region.address
        before, after, moved = [], [], {}
        for start, stop in runs:
            before += copy(at, start, stop - start)
            after += copy(start, at, stop - start)
            for name, span in placed.spans.items():
                if start <= span.start < stop:
                    moved[name] = Span(*[it + at - start for it in span])
            at += stop - start
        return before, Placed(placed.grid, moved), after

    def _each(self, grids: Sequence[Placed]) -> list[Dispatch]:
        return [it for grid in grids for it in self._alone(grid)]

    def _alone(self, placed: Placed) -> list[Dispatch]:
        """Its shader knows the pages of each operand."""
        pages: dict[Buffer, int] = {}

        def bind(name: str, pieces: list[Piece]) -> tuple[Any, list[Field]]:
            return tuple([pages.setdefault(piece.buffer, len(pages)) for piece in pieces]), []

        form, packed = placed.packed(bind, self._limits.threads)
        adapter, groups = self._device.adapter, placed.grid.groups
        return dispatches(
            adapter, form, (*pages,), groups, lambda at: packed + struct.pack("i", at)
        )


def _span(t: Tensor, scratch: int) -> Span:
    (start, stop), first = extent(t), address_with(scratch, t)
    shift = first - t.offset * t.dtype.itemsize
    return Span(start + shift, stop + shift, first)


def _joined(spans: Iterable[Span]) -> list[tuple[int, int]]:
    """The ranges that they cover, widened to the size of any element."""
    runs: list[tuple[int, int]] = []
    for start, stop in sorted((it.start // 8 * 8, -(-it.stop // 8) * 8) for it in spans):
        if runs and start <= runs[-1][1]:
            runs[-1] = runs[-1][0], max(runs[-1][1], stop)
        else:
            runs.append((start, stop))
    return runs
