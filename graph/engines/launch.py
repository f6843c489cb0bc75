"""The record of one launch, which ops make, the compiler rewrites and a replay runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from typing import Any

from graph.engines.tensor import Tensor

Operands = Sequence[Tensor | None]
Machine = tuple[int | None, str | None]
"""A thread count and an instruction set. An engine that has no choice of one gives None."""

running_definition: ContextVar[str] = ContextVar("running_definition", default="")
"""The op whose definition is making launches now. The tracer copies it to `Launch.definition`."""


class Phase(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"
    """Only launches of this phase write lasting state, and they run all or not at all. A compiled
    step may have some among those of backward, but only after the last one that can fail."""


@dataclass(eq=False, slots=True)
class Launch:
    """A kernel with its operands. Whoever wants another launch makes a copy and changes that."""

    kernel: str
    outs: Sequence[Any]
    ins: Sequence[Any]
    params: Sequence[Any] = ()
    label: str = ""
    """The node that it belongs to."""
    phase: Phase = Phase.UPDATE
    function: Callable[..., Any] | None = None
    """Python that runs in place of a kernel."""
    scratch: Tensor | None = None
    definition: str = ""
    """The op whose definition it is part of, where the engine has no kernel for that op."""
    repeat: bool = False
    """It computes a forward value a second time."""
    origin: int = 0
    """Its position in the trace before fusion."""
    machine: Machine | None = None
    """What its scratch was sized for, and so what it runs on, whatever the engine's settings have
    become since. With None it follows them."""
    checked: bool = False
    """Its indices have passed the same check in an earlier launch, so it cannot fail."""

    @property
    def culprit(self) -> str:
        """What an error in it is blamed on."""
        return f"the backward of {self.label}" if self.phase is Phase.BACKWARD else self.label

    def with_operands(
        self, outs: Sequence[Any], ins: Sequence[Any], scratch: Tensor | None = None
    ) -> Launch:
        """A copy. The compiler makes many, and this is much quicker than `dataclasses.replace`."""
        return Launch(
            self.kernel,
            outs,
            ins,
            self.params,
            self.label,
            self.phase,
            self.function,
            scratch,
            self.definition,
            self.repeat,
            self.origin,
            self.machine,
            self.checked,
        )
