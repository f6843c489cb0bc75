"""The engine that records launches instead of running them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from graph.compile.ir import (
    HOST,
    Buffer,
    buffers,
)
from graph.engines.base import Counter, Engine
from graph.engines.launch import Launch, Operands, Phase, running_definition
from graph.engines.memory import Memory
from graph.engines.tensor import Shape, Spec, Tensor, row_major


class _PlannedMemory(Memory):
    def empty(self, shape: Shape, dtype: np.dtype, label: str | None = None) -> Tensor:
        buffer = Buffer(prod(shape) * dtype.itemsize, label or "graph")
        return Tensor(buffer, 0, shape, row_major(shape), dtype)


class Tracer(Engine):
    name = "tracer"

    def __init__(self, target: Engine) -> None:
        self.arena, self.memory = target.arena, _PlannedMemory(target.arena)
        self._target = target
        self.start()

    def start(self) -> None:
        self.instructions: list[Launch] = []
        self.phase = Phase.FORWARD

    def provenance(self) -> dict[str, Any]:
        return self._target.provenance()

    def supports(self, kernel: str, dtype: np.dtype) -> bool:
        return self._target.supports(kernel, dtype)

    def launch(self, kernel: str, outs: Operands, ins: Operands, params: Sequence[Any]) -> None:
        label = next((buffer.label for buffer in buffers((*outs, *ins))), kernel)
        launch = Launch(kernel, tuple(outs), tuple(ins), tuple(params), label, self.phase)
        launch.definition = running_definition.get()
        self.instructions.append(launch)

    def commit(self, launches: Sequence[Launch], counters: Sequence[Counter] = ()) -> None:
        self.phase = Phase.UPDATE
        self.instructions += launches

    def call(
        self,
        function: Callable[..., Sequence[Tensor]],
        ins: Sequence[Any],
        specs: Callable[[], Sequence[Spec]],
        label: str,
        keeps_inputs: bool = False,
    ) -> Sequence[Tensor]:
        outs = tuple(self.memory.empty(*spec, label) for spec in specs())
        self.instructions.append(
            Launch(HOST, outs, tuple(ins), (keeps_inputs,), label, self.phase, function)
        )
        return outs
