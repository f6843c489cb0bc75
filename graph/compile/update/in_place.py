"""Turns launches that compute the next values of lasting state into launches that write it.

A launch writes straight into the state where no later one reads the old value. Any other new value
waits in a temporary, and is copied at the end.
"""

from __future__ import annotations

from collections.abc import Sequence

from graph.compile.ir import (
    Buffer,
    Places,
    Trace,
    Uses,
    buffers,
    fills,
    is_elementwise,
    is_pure,
    relocated,
)
from graph.compile.passes.fusion import fuse_runs
from graph.compile.passes.simplify import remove_dead
from graph.compile.plan.plan import pack
from graph.compile.record.tracer import Tracer
from graph.core.context import Context
from graph.engines.base import Engine
from graph.engines.dtypes import BOOL
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Tensor


class InPlace:
    """`code` is what `ctx` has recorded, and goes on recording. It reads the planned `inputs` and
    lasting state. `writes` pairs whole tensors of state, or planned ones that stand for it, with
    their next values."""

    def __init__(
        self,
        ctx: Context,
        code: list[Launch],
        inputs: Sequence[Tensor],
        writes: Sequence[tuple[Tensor, Tensor]],
    ) -> None:
        self._inputs, self.label = inputs, ctx.label
        given = buffers([*inputs, *(target for target, _ in writes)])
        targets: dict[Buffer, Tensor] = {}
        news = []
        for target, new in writes:
            if _same_elements(new, target):
                continue
            if not fills(new) or new.buffer in targets or new.buffer in given:
                new = ctx.copy(ctx.empty(*new.spec), new)
            targets[new.buffer] = target
            news.append(new)
        trace = fuse_runs(_scalars_first(remove_dead(Trace(code, (), tuple(news)))))
        checks = [at for at, it in enumerate(trace.instructions) if KERNELS[it.kernel].checks]
        self.fallible = max(checks, default=-1) + 1
        """This many launches may meet a bad index, and so write no state."""

        uses, end = Uses(trace), len(code)
        direct = {}
        for new in news:
            at, target = uses.only_writer(new.buffer), targets[new.buffer]
            if at is not None and at >= self.fallible and _may_overwrite(trace, at, new, target):
                direct[new.buffer] = target.buffer, 0
            else:
                ctx.copy(target, new)
        self._code = [_placed(it, direct) for it in (*trace.instructions, *code[end:])]

        spans = Trace(self._code, (), ()).lifetimes()
        spans = {buffer: span for buffer, span in spans.items() if buffer not in given}
        self._offsets, self.nbytes = pack(spans)
        """The room that its temporaries need."""

    def bind(self, inputs: Sequence[Tensor], room: Tensor) -> list[Launch]:
        """Its launches on contiguous inputs, with the temporaries in the buffer of `room`."""
        places = {buffer: (room.buffer, offset) for buffer, offset in self._offsets.items()}
        for placeholder, t in zip(self._inputs, inputs):
            places[placeholder.buffer] = t.buffer, t.offset * t.dtype.itemsize
        return [_placed(it, places) for it in self._code]


def in_turn(engine: Engine, calls: Sequence[tuple[InPlace, Sequence[Tensor]]]) -> list[Launch]:
    """The launches of several, each on its inputs, none of which can fail. Those that could are
    launched at once, and keep their results in room of their own. The others share theirs, except
    in a compiled step, whose plan may run them in any order and reuses memory by itself."""
    planned = isinstance(engine, Tracer) and not engine.leases
    nbytes = max((it.nbytes for it, _ in calls if not it.fallible), default=0)
    shared = engine.memory.empty((nbytes,), BOOL, calls[0][0].label)
    launches = []
    for it, inputs in calls:
        own = it.fallible or planned
        room = engine.memory.empty((it.nbytes,), BOOL, it.label) if own else shared
        code = it.bind(inputs, room)
        for launch in code[: it.fallible]:
            engine.launch(launch.kernel, launch.outs, launch.ins, launch.params)
        launches += code[it.fallible :]
    return launches


def _same_elements(t: Tensor, whole: Tensor) -> bool:
    return t.buffer is whole.buffer and t.size == whole.size and t.offset == 0 and t.contiguous


def _scalars_first(trace: Trace) -> Trace:
    """Moves the arithmetic on single numbers out from between the maps over whole tensors."""
    uses, early, late = Uses(trace), [], []
    waiting: set[Buffer] = set()
    for it in trace.instructions:
        alone = all(uses.only_writer(buffer) is not None for buffer in buffers(it.outs))
        scalar = is_elementwise(it) and it.outs[0].size == 1
        if scalar and alone and waiting.isdisjoint(buffers(it.ins)):
            early.append(it)
        else:
            late.append(it)
            waiting.update(buffers(it.outs))
    return Trace([*early, *late], trace.inputs, trace.outputs)


def _may_overwrite(trace: Trace, at: int, new: Tensor, target: Tensor) -> bool:
    """Whether the launch that writes `new` may write `target` in its place."""

    def reads(it: Launch) -> list[Tensor]:
        return [t for t in it.ins if t is not None and t.buffer is target.buffer]

    writer, *later = trace.instructions[at:]
    if not is_pure(writer) or any(map(reads, later)):
        return False
    if not is_elementwise(writer):
        return not reads(writer)
    # A map reads each element before it writes that one, but may by then have written others.
    out = next(t for t in writer.outs if t.buffer is new.buffer)
    return fills(out) and all(_same_elements(t, target) for t in reads(writer))


def _placed(it: Launch, places: Places) -> Launch:
    copy = relocated(it, places)
    copy.phase = Phase.UPDATE
    return copy
