"""Where a compiled step's time goes."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from arena import format_size
from graph.compile.ir import LOOP, Buffer, Trace, bytes_moved, can_unroll, flops_of, is_kernel
from graph.compile.replay.calls import HostCall
from graph.compile.replay.executable import Workspace
from graph.compile.replay.loop import run_loop, unrolled
from graph.core.transaction import begin_commit
from graph.engines.base import Engine
from graph.engines.errors import blame
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, Phase
from graph.engines.program import Program


@dataclass(frozen=True)
class Row:
    node: str
    phase: str
    kernel: str
    detail: str
    seconds: float
    flops: float
    nbytes: int
    launches: int = 1

    @property
    def gflops(self) -> float:
        """GFLOP/s; zero for a kernel whose time is set by memory."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True)
class Profile:
    """`rows` has each launch in order, with its median time. Printing sums like launches."""

    rows: list[Row]
    software: bool = False
    """Whether a GPU's driver ran them on the CPU."""

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.rows)

    def grouped(self) -> list[Row]:
        """One row for each kernel and shape, the slowest first."""
        groups: dict[tuple[str, str], list[Row]] = {}
        for row in self.rows:
            groups.setdefault((row.kernel, row.detail), []).append(row)
        totals = [
            replace(
                rows[0],
                seconds=sum(row.seconds for row in rows),
                flops=sum(row.flops for row in rows),
                nbytes=sum(row.nbytes for row in rows),
                launches=len(rows),
            )
            for rows in groups.values()
        ]
        return sorted(totals, key=lambda row: -row.seconds)

    def __repr__(self) -> str:
        total = self.seconds
        lines = [f"{'ms':>9} {'share':>6} {'calls':>5} {'GFLOP/s':>8} {'bytes':>11}  kernel"]
        for row in self.grouped():
            rate = f"{row.gflops:.1f}" if row.flops else ""
            lines.append(
                f"{row.seconds * 1e3:9.4f} {row.seconds / (total or 1):6.1%} {row.launches:5} "
                f"{rate:>8} {format_size(row.nbytes):>11}  {row.kernel} {row.detail}"
            )
        where = ", in software: these are not a GPU's times" if self.software else ""
        return "\n".join([*lines, f"{total * 1e3:9.4f} in {len(self.rows)} launches{where}"])


def detail_of(it: Launch) -> str:
    if it.kernel == LOOP:
        return f"{it.params[0].count} times {len(it.params[0].body.launches)} launches"
    text = KERNELS[it.kernel].describe_size(it.outs, it.ins, it.params) if is_kernel(it) else ""
    words = [text, *[str(p) for p in it.params if isinstance(p, Program)]]
    if it.definition:
        words.append(f"(definition of {it.definition})")
    return " ".join(words).strip()


def _timer(engine: Engine, it: Launch) -> Callable[[], Sequence[float]]:
    """For an instruction that is no kernel."""
    if not can_unroll(it):
        return partial(_time_call, engine, it)
    replay = engine.replay([*unrolled(it)])
    return lambda: [sum(replay.timed())]


def _time_call(engine: Engine, it: Launch) -> list[float]:
    start = time.perf_counter()
    try:
        if it.kernel == LOOP:
            run_loop(engine, it)
        elif it.phase is not Phase.UPDATE:  # that would add into `.grad`, or wait for other ranks
            HostCall(engine, {}, it)([])
    except Exception as error:
        blame(error, it.label)
        raise
    engine.synchronize()  # a device has only been given the work
    return [time.perf_counter() - start]


def measure(
    trace: Trace, engine: Engine, workspace: Workspace, arrays: Sequence[Any], repeat: int
) -> Profile:
    """Runs a step `repeat` times from the same state, which it puts back after each."""
    code = trace.instructions
    parts: list[Callable[[], Sequence[float]]] = []
    for kernels, run in groupby(map(workspace.bind_launch, code), is_kernel):
        if kernels:
            parts.append(engine.replay(list(run)).timed)
        else:
            parts += [_timer(engine, it) for it in run]

    lasting = [t for it in code for t in it.outs if t is not None and type(t.buffer) is not Buffer]
    before = [engine.memory.download(t) for t in lasting]

    def timed() -> list[float]:
        for tensor, array in zip(trace.inputs, arrays):
            engine.memory.write(workspace.bind(tensor), array)
        begin_commit()  # so that Ctrl-C cannot come before the state is put back
        try:
            with engine.one_pass():
                return [seconds for part in parts for seconds in part()]
        finally:
            for tensor, array in zip(lasting, before):
                engine.memory.write(tensor, array)

    times = np.median([timed() for _ in range(repeat)], axis=0).tolist()
    return Profile(
        [
            Row(
                it.label,
                it.phase.value,
                it.kernel,
                detail_of(it),
                seconds,
                flops_of(it),
                bytes_moved(it),
            )
            for it, seconds in zip(code, times)
        ],
        bool(engine.provenance().get("software")),
    )
