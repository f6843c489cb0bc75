"""The engine that records launches instead of running them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from graph.compile.ir import HOST, PIN, UNPIN, Buffer, buffers
from graph.core.saver import Saver
from graph.engines.base import Counter, Engine
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, Operands, Phase, running_definition
from graph.engines.memory import Memory
from graph.engines.tensor import Shape, Spec, Tensor, row_major
from graph.engines.update_definitions import supported


def planned(shape: Shape, dtype: np.dtype, label: str | None = None) -> Tensor:
    """A tensor over a new buffer that has no memory yet."""
    buffer = Buffer(prod(shape) * dtype.itemsize, label or "graph")
    return Tensor(buffer, 0, shape, row_major(shape), dtype)


class _PlannedMemory(Memory):
    empty = staticmethod(planned)


class Tracer(Engine):
    """It stands in for `target`. As a `SaveRecorder` it also records pins."""

    name = "tracer"

    def __init__(self, target: Engine) -> None:
        self.arena, self.memory = target.arena, _PlannedMemory(target.arena)
        self.target: Engine = target.target if isinstance(target, Tracer) else target
        self.fallbacks = target.fallbacks
        self.leases = False
        """Whether each buffer will be an arena block of its own, and not part of a workspace."""
        self.instructions: list[Launch] = []
        self.phase = Phase.FORWARD
        self.expected: Sequence[Spec] | None = None
        """What the next call is known to return, so that it need not be asked."""

    def provenance(self) -> dict[str, Any]:
        return self.target.provenance()

    def supports(self, kernel: str, dtype: np.dtype) -> bool:
        return self.target.supports(kernel, dtype)

    def launch(self, kernel: str, outs: Operands, ins: Operands, params: Sequence[Any]) -> None:
        KERNELS[kernel].check(outs, ins, params)
        planned_ones = buffers(outs) or buffers(ins)
        label = planned_ones[0].label if planned_ones else kernel
        launch = Launch(kernel, tuple(outs), tuple(ins), tuple(params), label, self.phase)
        launch.definition = running_definition.get()
        self.instructions.append(launch)

    def commit(self, launches: Sequence[Launch], counters: Sequence[Counter] = ()) -> None:
        self.phase = Phase.UPDATE
        self.instructions += supported(self, launches)

    def call(
        self,
        function: Callable[..., Sequence[Tensor]],
        ins: Sequence[Any],
        specs: Callable[[], Sequence[Spec]],
        label: str,
        keeps_inputs: bool = False,
    ) -> Sequence[Tensor]:
        expected, self.expected = self.expected, None
        outs = tuple([planned(*spec, label) for spec in expected or specs()])
        self.instructions.append(
            Launch(HOST, outs, tuple(ins), (keeps_inputs,), label, self.phase, function)
        )
        return outs

    def save(self, saver: Saver, items: tuple[Any, ...], position: int | None) -> None:
        params = saver, position
        self.instructions.append(Launch(PIN, (), items, params, saver.label, self.phase))

    def release(self, saver: Saver) -> None:
        # As the last reader of the saves, it keeps their buffers from any other use until now.
        items = (*saver.saved, *saver.inputs.values())
        self.instructions.append(Launch(UNPIN, (), items, (saver,), saver.label, self.phase))
