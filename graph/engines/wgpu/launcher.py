"""From launches of the kernel table to the device's dispatches."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from arena import format_size
from arena.devices.wgpu import WgpuDevice
from arena.devices.wgpu.adapter import Buffer, Dispatch
from arena.devices.wgpu.regions import Region, joined
from graph.engines.dtypes import BOOL
from graph.engines.errors import GraphError
from graph.engines.gpu.lowering import SCRATCH
from graph.engines.gpu.status import StatusWord
from graph.engines.launch import Launch
from graph.engines.memory import Memory, address
from graph.engines.wgpu.arguments import Packed, Placed, dispatches
from graph.engines.wgpu.bundles import bundler_of
from graph.engines.wgpu.shader import Form
from graph.engines.wgpu.templates import STATUS, template_of


class Dispatches:
    """The dispatches of each launch in a batch, and the scratch that they use."""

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
        self._limits, self._bundler = device.adapter.limits, bundler_of(device.adapter)

    def prepare(self, launches: Sequence[Launch]) -> Dispatches:
        self._device.queue.check_process()
        batch = Dispatches(self._device)
        for launch in launches:
            (grids, scratch_bytes), scratch = template_of(launch, self._limits), launch.scratch
            if scratch is None and scratch_bytes:
                scratch = self._memory.empty((scratch_bytes,), BOOL, "scratch")
                batch.kept.append(scratch)
            tensors: dict[Any, Any] = dict(enumerate((*launch.outs, *launch.ins)))
            tensors |= {STATUS: self._status.tensor, SCRATCH: scratch}
            addresses = {key: address(t) for key, t in tensors.items() if t}
            place = addresses, self._status.number(launch)
            batch.groups.append([it for grid in grids for it in self._bound(grid, *place)])
        return batch

    def _bound(
        self, work: Packed | list[Packed], addresses: dict[Any, int], fault: int
    ) -> list[Dispatch]:
        grids = work if isinstance(work, list) else [work]
        run = self._bundler.dispatches if grids is work else self._each
        direct, staged = [], []
        for grid in grids:
            spans = [span.moved(addresses.get(buffer, 0)) for buffer, span in grid.spans]
            placed = Placed(grid, spans, fault)
            if len(placed.pages) <= self._limits.bindings:
                direct.append(placed)
            else:
                before, moved, after = self._staged(placed)
                staged += [*before, *run([moved]), *after]
        return run(direct) + staged

    def _staged(self, placed: Placed) -> tuple[list[Dispatch], Placed, list[Dispatch]]:
        """Operands that lie in too many pages are copied together for the grid, and back."""
        whole_elements = [(it.start // 8 * 8, -(-it.stop // 8) * 8) for it in placed.spans]
        runs = joined(it for it, pieces in zip(whole_elements, placed.pieces) if pieces)
        total, room = sum(stop - start for start, stop in runs), self._limits.buffer_bytes
        if total > self._limits.bindings * room:
            raise GraphError(
                f"its operands span {format_size(total)}, and {self._device.adapter.name} binds at "
                f"most {self._limits.bindings} buffers of {format_size(room)} to a kernel"
            )
        region = Region(self._device.adapter, total)
        copy, at = self._device.queue.moves.copy, region.address
        before, after, moved = [], [], [*placed.spans]
        for start, stop in runs:
            before += copy(at, start, stop - start)
            after += copy(start, at, stop - start)
            for n, span in enumerate(placed.spans):
                if start <= span.start < stop:
                    moved[n] = span.moved(at - start)
            at += stop - start
        return before, Placed(placed.grid, moved, placed.fault), after

    def _each(self, grids: Sequence[Placed]) -> list[Dispatch]:
        return [it for grid in grids for it in self._alone(grid)]

    def _alone(self, placed: Placed) -> list[Dispatch]:
        """A grid outside a bundle, whose shader is compiled for the pages of each operand."""
        pages: dict[Buffer, int] = {}
        bindings = [
            tuple([pages.setdefault(piece.buffer, len(pages)) for piece in pieces])
            for pieces in placed.pieces
        ]
        form, packed = Form(placed.grid.signature, tuple(bindings)), placed.arguments()
        adapter, groups = self._device.adapter, placed.grid.groups
        return dispatches(
            adapter, form, (*pages,), groups, lambda at: packed + struct.pack("i", at)
        )
