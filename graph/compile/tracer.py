"""The engine that records launches instead of running them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from graph.compile.ir import HOST, Buffer, Instruction, Phase, buffers
from graph.engines.base import Counter, Engine, Launch, Operands
from graph.engines.tensor import Shape, Spec, Tensor, row_major


class Tracer(Engine):
    name = "tracer"

    def __init__(self, target: Engine) -> None:
        super().__init__(target.arena)
        self._target = target
        self.start()

    def start(self) -> None:
        self.instructions: list[Instruction] = []
        self.phase = Phase.FORWARD

    def provenance(self) -> dict[str, Any]:
        return self._target.provenance()

    def empty(self, shape: Shape, dtype: np.dtype, label: str | None = None) -> Tensor:
        buffer = Buffer(prod(shape) * dtype.itemsize, label or "graph")
        return Tensor(buffer, 0, shape, row_major(shape), dtype)

    def launch(self, kernel: str, outs: Operands, ins: Operands, params: Sequence[Any]) -> None:
        label = next((buffer.label for buffer in buffers((*outs, *ins))), kernel)
        self._record(Launch(kernel, outs, ins, params, label))

    def commit(self, launches: Sequence[Launch], counters: Sequence[Counter] = ()) -> None:
        self.phase = Phase.COMMIT
        for launch in launches:
            self._record(launch)

    def call(
        self,
        function: Callable[..., Sequence[Tensor]],
        ins: Sequence[Any],
        specs: Callable[[], Sequence[Spec]],
        label: str,
        keeps_inputs: bool = False,
    ) -> Sequence[Tensor]:
        outs = tuple(self.empty(*spec, label) for spec in specs())
        self.instructions.append(
            Instruction(HOST, outs, tuple(ins), (), label, self.phase, function, keeps_inputs)
        )
        return outs

    def _record(self, launch: Launch) -> None:
        kernel, outs, ins, params, label, _ = launch
        self.instructions.append(
            Instruction(kernel, tuple(outs), tuple(ins), tuple(params), label, self.phase)
        )
