"""From launches of the kernel table to the device's dispatches."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from arena import format_size
from arena.devices.wgpu import WgpuDevice
from arena.devices.wgpu.adapter import Adapter, Buffer, Dispatch
from arena.devices.wgpu.regions import Region, pieces_of
from graph.engines.dtypes import BOOL
from graph.engines.errors import GraphError
from graph.engines.launch import Launch
from graph.engines.lowering import Fault, address_with
from graph.engines.memory import Memory, address, extent
from graph.engines.status import StatusWord
from graph.engines.tensor import Tensor
from graph.engines.wgpu import shader
from graph.engines.wgpu.launches import LOWERINGS
from graph.engines.wgpu.lowering import Grid, Lowering, fitted
from graph.engines.wgpu.shader import Form, Operand

_Field = tuple[str, str, bytes]  # its name, its type and its value


class _Span(NamedTuple):
    """The addresses that an operand touches, and that of its first element."""

    start: int
    stop: int
    first: int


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
        self._limits = device.adapter.limits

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

    def _bound(self, grid: Grid, scratch: int, fault: int) -> list[Dispatch]:
        arguments = {"status": self._status.tensor, **grid.arguments}
        arguments = {name: fault if it is Fault else it for name, it in arguments.items()}
        tensors = {name: it for name, it in arguments.items() if isinstance(it, Tensor)}
        spans = {name: _span(t, scratch) for name, t in tensors.items() if t.size}
        pages = {
            it.buffer for start, stop, _ in spans.values() for it in pieces_of(start, stop - start)
        }
        if len(pages) <= self._limits.bindings:
            return self._dispatches(grid, arguments, spans)
        return self._staged(grid, arguments, spans)

    def _staged(
        self, grid: Grid, arguments: dict[str, Any], spans: dict[str, _Span]
    ) -> list[Dispatch]:
        """Operands that lie in too many pages are copied together for the grid, and back."""
        runs = _joined(spans.values())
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
            for name, span in spans.items():
                if start <= span.start < stop:
                    moved[name] = _Span(*[it + at - start for it in span])
            at += stop - start
        return [*before, *self._dispatches(grid, arguments, moved), *after]

    def _dispatches(
        self, grid: Grid, arguments: dict[str, Any], spans: dict[str, _Span]
    ) -> list[Dispatch]:
        pages: dict[Buffer, int] = {}
        operands, fields, macros = [], [], [("THREADS", str(self._limits.threads))]
        for name, it in arguments.items():
            if name.isupper():
                macros.append((name, str(it).lower() if type(it) is bool else str(it)))
            elif it is None:
                operands.append(Operand(name, "float32", None))
            elif isinstance(it, Tensor):
                start, stop, first = spans.get(name, _Span(0, 0, 0))
                pieces, size = pieces_of(start, stop - start), it.dtype.itemsize
                bindings = [pages.setdefault(piece.buffer, len(pages)) for piece in pieces]
                operands.append(Operand(name, _name_of(it.dtype), tuple(bindings)))
                if pieces:
                    fields.append(
                        _field(f"{name}_start", (pieces[0].offset + first - start) // size)
                    )
                for n, piece in enumerate(pieces[:-1]):
                    fields.append(_field(f"{name}_page{n}", piece.buffer.size // size))
            else:
                fields.append(_field(name, it))
        fields.append(_field("threads", grid.threads or 0))
        fields.sort(key=lambda field: -len(field[2]))  # so that none needs padding
        types = (*[field[:2] for field in fields], ("first_group", "i32"))
        form = Form(grid.function, grid.threads is None, tuple(operands), types, tuple(macros))
        pipeline, packed = _pipeline(self._device.adapter, form), b"".join(it[2] for it in fields)
        most = self._limits.groups
        return [
            Dispatch(
                pipeline, (*pages,), packed + struct.pack("i", at), min(most, grid.groups - at)
            )
            for at in range(0, grid.groups, most)
        ]


@cache
def _pipeline(adapter: Adapter, form: Form) -> Any:
    # GPUs may flush subnormals, and the software drivers do not.
    text = shader.source(form, unflushed=not adapter.software)
    return adapter.pipeline(text, len({page for it in form.operands for page in it.bindings or ()}))


@cache
def _name_of(dtype: np.dtype) -> str:
    return dtype.name  # which takes NumPy several microseconds


def _span(t: Tensor, scratch: int) -> _Span:
    (start, stop), first = extent(t), address_with(scratch, t)
    shift = first - t.offset * t.dtype.itemsize
    return _Span(start + shift, stop + shift, first)


def _joined(spans: Iterable[_Span]) -> list[tuple[int, int]]:
    """The ranges that they cover, widened to the size of any element."""
    runs: list[tuple[int, int]] = []
    for start, stop in sorted((it.start // 8 * 8, -(-it.stop // 8) * 8) for it in spans):
        if runs and start <= runs[-1][1]:
            runs[-1] = runs[-1][0], max(runs[-1][1], stop)
        else:
            runs.append((start, stop))
    return runs


def _field(name: str, value: Any) -> _Field:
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
