"""Replays of launches that change lasting state, such as an update or a sum into `.grad`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from graph.compile.ir import Trace
from graph.compile.record.tracer import Tracer, planned
from graph.compile.replay.executable import Executable
from graph.core.collector import collecting_rarely
from graph.core.transaction import begin_commit
from graph.engines.base import Counter, Engine
from graph.engines.dtypes import BOOL
from graph.engines.launch import Launch, Machine
from graph.engines.tensor import Tensor
from graph.engines.update_definitions import supported

Launches = Callable[[Engine, Sequence[Tensor]], list[Launch]]
"""Makes the launches, on the engine or its tracer, from the tensors that change between calls."""


class Commit:
    """Recorded launches. A call takes the buffers of that call's tensors."""

    @collecting_rarely
    def __init__(
        self,
        engine: Engine,
        launches: Launches,
        tensors: Sequence[Tensor],
        counters: Sequence[Counter],
        machine: Machine,
    ) -> None:
        tracer, given = Tracer(engine), [planned(*t.spec) for t in tensors]
        tracer.leases = True
        for placeholder, tensor in zip(given, tensors):
            placeholder.offset = tensor.offset
        tracer.commit(launches(tracer, given))
        # An update leases all its memory before it starts, so its launches share their scratch.
        scratch = partial(planned, dtype=BOOL, label="scratch")
        trace = Trace(engine.sharing_scratch(tracer.instructions, scratch, machine), (), ())
        executable = Executable(trace, engine, given=[t.buffer for t in given], counters=counters)
        self._run = executable.entries[0]
        self._spare_registers = [None] * (len(executable.registers) - len(given))

    def __call__(self, buffers: list[Any]) -> None:
        frame = buffers + self._spare_registers
        try:
            self._run(frame, ())
        finally:
            frame.clear()  # an exception's traceback must not keep the blocks


class CommitCache(dict[Hashable, Commit | None]):
    """A key's launches are recorded when it comes the second time, as a graph's shapes are. Until
    then its value is None."""

    def __init__(self, max_keys: int) -> None:
        super().__init__()
        self._max_keys = max_keys

    def commit(
        self,
        key: Hashable,
        engine: Engine,
        machine: Machine,
        launches: Launches,
        tensors: Sequence[Tensor],
        counters: Sequence[Counter] = (),
    ) -> None:
        """Runs launches that have no replay yet, over contiguous tensors."""
        if key in self:
            self[key] = replay = Commit(engine, launches, tensors, counters, machine)
            return replay([t.buffer for t in tensors])
        if len(self) >= self._max_keys:
            self.clear()
        self[key] = None
        made = [*supported(engine, launches(engine, tensors))]
        begin_commit()
        engine.commit(made, counters)
