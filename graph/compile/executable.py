"""A plan bound to a workspace: runs of launches that the engine replays, with Python between."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from arena import Block
from graph.compile.ir import HOST, Buffer
from graph.compile.plan import Plan
from graph.engines.base import Boundary, Counter, Engine, Replay
from graph.engines.errors import GraphError, blame
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Tensor


class _HostCall:
    def __init__(
        self, engine: Engine, it: Launch, outs: Sequence[Tensor], ins: Sequence[Any]
    ) -> None:
        self._engine, self._it, self._outs, self._ins = engine, it, outs, ins
        self.commits = it.phase is Phase.UPDATE

    def run(self) -> None:
        engine, it, ins = self._engine, self._it, self._ins
        assert it.function is not None
        if self.commits:
            engine.synchronize()
        try:
            if it.params[0]:  # it keeps its inputs, whose memory the plan reuses, so it gets copies
                ins = [
                    engine.memory.upload(engine.memory.view(t), label=it.label)
                    if isinstance(t, Tensor)
                    else t
                    for t in ins
                ]
            results = engine.call(it.function, ins, list, it.label)
            for out, result in zip(self._outs, results):
                if result.spec != out.spec:
                    raise GraphError(
                        f"forward gave {result.shape} {result.dtype}, "
                        f"but infer promised {out.shape} {out.dtype}"
                    )
                engine.memory.write(out, engine.memory.view(result))
        except Exception as error:
            blame(error, f"the backward of {it.label}" if it.phase is Phase.BACKWARD else it.label)
            raise

    def timed(self) -> list[float]:
        start = time.perf_counter()
        if not self.commits:
            self.run()
        return [time.perf_counter() - start]


class Executable:
    """`counters` are raised as the last launch finishes."""

    def __init__(
        self,
        plan: Plan,
        engine: Engine,
        workspace: Block,
        names: tuple[str, ...],
        counters: Sequence[Counter],
    ) -> None:
        def bound(operands: Sequence[Any]) -> tuple[Any, ...]:
            return tuple([_bound(t, plan.offsets, workspace) for t in operands])

        def launch(it: Launch) -> Launch:
            (scratch,) = bound((it.scratch,))
            return replace(it, outs=bound(it.outs), ins=bound(it.ins), scratch=scratch)

        self.plan, self._engine = plan, engine
        self._inputs, self._outputs = bound(plan.trace.inputs), bound(plan.trace.outputs)
        self._parts: list[_HostCall | Replay] = []
        launches: list[Launch] = []
        for on_host, run in groupby(plan.trace.instructions, lambda it: it.kernel == HOST):
            if on_host:
                self._parts += [engine.replay(launches)] if launches else []
                self._parts += [_HostCall(engine, it, bound(it.outs), bound(it.ins)) for it in run]
                launches = []
            else:
                launches = [launch(it) for it in run]
        self._last = engine.replay(launches, counters, Boundary(names, self._inputs, self._outputs))
        self.shortcut = None if self._parts else self._last.call
        """Runs the whole step in one call, if it holds no Python and the inputs fit as they are."""

    def run(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        self._load(arrays)
        with self._engine.one_pass():
            for part in self._parts:
                part.run()
            self._last.run()
        return tuple([self._engine.memory.download(output) for output in self._outputs])

    def timed(self, arrays: Sequence[Any]) -> list[float]:
        self._load(arrays)
        with self._engine.one_pass():
            return [seconds for part in (*self._parts, self._last) for seconds in part.timed()]

    def _load(self, arrays: Sequence[Any]) -> None:
        for tensor, array in zip(self._inputs, arrays):
            self._engine.memory.write(tensor, array)


def _bound(t: Any, offsets: dict[Buffer, int], workspace: Block) -> Any:
    if not isinstance(t, Tensor) or type(t.buffer) is not Buffer:
        return t
    offset = offsets[t.buffer] // t.dtype.itemsize + t.offset
    return Tensor(workspace, offset, t.shape, t.strides, t.dtype)
