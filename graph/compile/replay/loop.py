"""The LOOP instruction: a body of launches that runs many times, each time at other addresses.

The C replay runs a body that has only native kernels. In a compiled step, a body of another
engine's kernels is unrolled, and so joins that engine's replay. Any other runs here, launch by
launch.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from graph.compile.ir import HOST, LOOP, can_unroll, has_only_kernels, relocated
from graph.compile.plan.scratch import scratch_size, sized
from graph.compile.record.tracer import Tracer
from graph.compile.replay.calls import Frame, HostCall, Registers, bind_launch
from graph.core.context import Context
from graph.core.saver import SavedTensors, Saver
from graph.engines import instructions as op
from graph.engines.base import Engine
from graph.engines.errors import blame
from graph.engines.instructions import Assembler
from graph.engines.launch import Launch, Machine, Phase
from graph.engines.native import NativeEngine, watches_launches
from graph.engines.tensor import Shape, Tensor, row_major

_MAX_REPLAYS = 8


class Port:
    """A buffer of a body, whose memory the loop supplies. To the passes it is lasting state."""

    __slots__ = ("nbytes",)

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Body:
    """Launches whose tensors all lie over ports. `saved` is where their custom nodes save. With
    `keeps`, each iteration's saves wait there for the backward loop.

    They have no scratch of their own, and share that of the loop's launch. If they can run in C,
    `replay` takes that launch's machine and the size of its scratch."""

    def __init__(
        self,
        launches: Sequence[Launch],
        engine: Engine,
        saved: SavedTensors | None = None,
        keeps: bool = False,
    ) -> None:
        self.launches = launches
        self.written = _ports([t for it in launches for t in it.outs])
        self.ports = [*dict.fromkeys(self.written + _ports([t for it in launches for t in it.ins]))]
        self.saved, self.keeps, self.replay = saved, keeps, None
        self.only_kernels = all(map(has_only_kernels, launches))
        if isinstance(engine, NativeEngine) and self.only_kernels:
            assemble = partial(_assemble, launches, self.ports, weakref.proxy(engine))
            self.replay = lru_cache(_MAX_REPLAYS)(assemble)


def _assemble(
    launches: Sequence[Launch], ports: list[Port], engine: Engine, machine: Machine, nbytes: int
) -> Any:
    code, scratch = Assembler(), Port(nbytes)
    for launch in launches:
        it = sized(launch, engine, machine, nbytes)
        if it.scratch is not None:
            it.scratch.buffer = scratch
        add_loop(code, it) if it.kernel == LOOP else code.launch(it)
    registers = {port: i for i, port in enumerate([*ports, scratch] if nbytes else ports)}
    return code.finish(1, None, registers, arena=engine.arena)


class Loop(NamedTuple):
    """Its instruction has a tensor for each of the body's ports among its `ins`, and those that the
    body writes among its `outs` too. None stands for the frame that each iteration pins."""

    body: Body
    count: int  # type: ignore[assignment]
    strides: tuple[int, ...]
    """For each port, the bytes from one iteration's address to the next."""
    saver: Saver
    """It keeps each iteration's frame, and what the iteration's custom nodes saved."""
    backward: bool
    """Its iterations use up those saves, the last first. Otherwise they make them."""


def launch_loop(
    ctx: Context,
    body: Body,
    count: int,
    moving: Mapping[Port, Tensor],
    fixed: Mapping[Port, Tensor | None],
    backward: bool = False,
) -> None:
    """Iteration t finds `moving[port][t]` or `fixed[port]` at each port."""
    if not count or not body.launches:
        return
    ins = tuple([moving[port] if port in moving else fixed[port] for port in body.ports])
    # An empty tensor has no memory to move through.
    strides = {port: t.strides[0] * t.dtype.itemsize for port, t in moving.items() if t.size}
    loop = Loop(body, count, (*[strides.get(port, 0) for port in body.ports],), ctx.saver, backward)
    it = Launch(LOOP, ins[: len(body.written)], ins, (loop,), ctx.label, Phase.FORWARD)
    if isinstance(ctx.engine, Tracer):
        it.phase = ctx.engine.phase
        ctx.engine.instructions.append(it)
    else:
        run_loop(ctx.engine, it)


def port_like(t: Any, strides: Shape | None = None) -> Tensor:
    """A tensor over a new port, of this shape and dtype. By default it is contiguous."""
    tensor = Tensor(None, 0, t.shape, row_major(t.shape) if strides is None else strides, t.dtype)
    tensor.buffer = Port(tensor.nbytes)
    return tensor


def add_loop(code: Assembler, it: Launch, blamed: bool = True) -> None:
    body, count, strides, saver, backward = it.params[0]
    sizes = [1 if t is None else t.dtype.itemsize for t in it.ins]
    frame = _frame_port(it)
    nbytes = frame.nbytes if frame and not backward else None
    ports, frames = (*zip(it.ins, sizes, strides),), frame and saver.frames
    if it.scratch is not None:
        ports += ((it.scratch, 1, 0),)
    replay = body.replay(it.machine, 0 if it.scratch is None else it.scratch.nbytes)
    culprit = it if blamed else None
    code.add(op.LOOP, replay, count, ports, frames, nbytes, it.label, culprit=culprit)


def unrolled(it: Launch) -> Iterator[Launch]:
    """The launches of every iteration of a loop over a workspace, or else the instruction."""
    if not can_unroll(it):
        yield it
        return
    body, count, *_ = it.params[0]
    labels = [": ".join(filter(None, (it.label, inner.label))) for inner in body.launches]
    for t in range(count):
        starts = _starts(it, t)
        for inner, label in zip(body.launches, labels):
            inner = relocated(inner, starts)
            inner.label, inner.phase = label, it.phase
            inner.scratch, inner.machine = it.scratch, it.machine
            yield from unrolled(inner)


def run_loop(engine: Engine, it: Launch) -> None:
    """Runs a loop whose tensors have memory. The caller names the node in an error."""
    if it.params[0].body.replay and not watches_launches(engine):
        if it.machine is None:  # no plan has given it scratch
            it = sized(it, engine, engine.machine())
            if it.scratch is not None:
                it.scratch.buffer = engine.arena.lease(scratch_size(it), "scratch")
        code = Assembler()
        code.add(op.POLL)
        add_loop(code, it, blamed=False)
        code.finish(1, None).run([], ())
    else:
        interpret(engine, {}, it, [])


def interpret(engine: Engine, registers: Registers, it: Launch, frame: Frame, *_: Any) -> None:
    """What the C replay does, for a body or an engine that needs Python."""
    it = bind_launch(it, registers, frame)
    body, count, _, saver, backward = it.params[0]
    arena, frame_port = engine.arena, _frame_port(it)
    for t in range(count):
        starts = _starts(it, t)
        if frame_port and not backward:
            block = arena.lease(frame_port.nbytes, it.label)
            saver.frames().append((arena.hold(block, it.label), block))
        if frame_port:
            starts[frame_port] = saver.frames()[-1][1], 0
        try:
            if body.saved and backward:
                body.saved.take_from(saver.iterations().inner.pop())
            for launch in body.launches:
                _run(engine, relocated(launch, starts))
            if body.saved and body.keeps:
                saver.iterations().inner.append(SavedTensors(arena))
                saver.iterations().inner[-1].take_from(body.saved)
        finally:
            if body.saved:
                body.saved.release()
        if frame_port and backward:
            saver.frames().pop()


def _starts(it: Launch, t: int) -> dict[Port, tuple[Any, int]]:
    """For each port, the buffer and the byte at which iteration `t` finds it."""
    loop = it.params[0]
    return {
        port: (x.buffer, x.offset * x.dtype.itemsize + t * stride)
        for port, x, stride in zip(loop.body.ports, it.ins, loop.strides)
        if x is not None
    }


def _run(engine: Engine, it: Launch) -> None:
    try:
        if it.kernel == LOOP:
            run_loop(engine, it)
        elif it.kernel == HOST:
            HostCall(engine, {}, it)([])
        else:
            engine.launch(it.kernel, it.outs, it.ins, it.params)
    except Exception as error:
        if it.label:
            blame(error, it.culprit)
        raise


def _ports(operands: Sequence[Any]) -> list[Port]:
    return [*dict.fromkeys([t.buffer for t in operands if isinstance(t, Tensor)])]


def _frame_port(it: Launch) -> Port | None:
    return next((port for port, t in zip(it.params[0].body.ports, it.ins) if t is None), None)
