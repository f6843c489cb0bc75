"""A trace: a flat list of instructions over buffers that have no memory yet.

Lasting state is written only by the last instructions, and a buffer is complete before anything
but its own writers reads it. So a pass may move or repeat any pure instruction.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from graph.engines.kernels import KERNELS
from graph.engines.tensor import Tensor

ALIGNMENT = 64
HOST = "python"


class Buffer:
    __slots__ = ("label", "nbytes")

    def __init__(self, nbytes: int, label: str) -> None:
        self.nbytes, self.label = nbytes, label

    @property
    def footprint(self) -> int:
        return -(-self.nbytes // ALIGNMENT) * ALIGNMENT


class Phase(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    COMMIT = "update"


def buffers(operands: Sequence[Any]) -> Iterator[Buffer]:
    """The planned buffers under some operands, leaving out lasting state."""
    return (t.buffer for t in operands if isinstance(t, Tensor) and type(t.buffer) is Buffer)


def fills(tensor: Tensor) -> bool:
    """Whether it is the whole of a planned buffer, in order."""
    buffer = tensor.buffer
    return type(buffer) is Buffer and tensor.nbytes == buffer.nbytes and tensor.contiguous


def moved(operands: Sequence[Any], to: Mapping[Buffer, Buffer]) -> tuple[Any, ...]:
    return tuple(
        Tensor(to[t.buffer], t.offset, t.shape, t.strides, t.dtype)
        if isinstance(t, Tensor) and type(t.buffer) is Buffer and t.buffer in to
        else t
        for t in operands
    )


@dataclass(eq=False, slots=True)
class Instruction:
    """A launch or, if `kernel` is HOST, a call of `function`. Passes copy and never change one."""

    kernel: str
    outs: tuple[Any, ...]
    ins: tuple[Any, ...]
    params: tuple[Any, ...]
    label: str
    phase: Phase
    function: Callable[..., Sequence[Tensor]] | None = None
    keeps_inputs: bool = False
    scratch: Tensor | None = None
    repeat: bool = False
    """It makes a forward value again."""
    origin: int = 0
    """Its place in the list before fusion."""

    @property
    def pure(self) -> bool:
        """Its only effect is to write planned buffers, from its inputs alone."""
        if self.kernel == HOST or self.phase is Phase.COMMIT:
            return False
        return not KERNELS[self.kernel].updates

    @property
    def is_copy(self) -> bool:
        if self.kernel != "map" or len(self.ins) != 1 or len(self.outs) != 1:
            return False
        out, source = self.outs[0], self.ins[0]
        return not self.params[0].steps and out.spec == source.spec

    @property
    def nbytes(self) -> int:
        """The bytes that it reads and writes, counting a broadcast operand once."""
        tensors = [t for t in (*self.outs, *self.ins) if isinstance(t, Tensor)]
        return sum(min(t.nbytes, t.buffer.nbytes) for t in tensors)

    @property
    def flops(self) -> float:
        count = self.kernel != HOST and KERNELS[self.kernel].flops
        return count(self.outs, self.ins, self.params) if count else 0.0

    def touched(self) -> Iterator[Buffer]:
        return buffers((*self.outs, *self.ins, self.scratch))

    def renamed(self, to: Mapping[Buffer, Buffer]) -> Instruction:
        if not any(buffer in to for buffer in self.touched()):
            return self
        return replace(self, outs=moved(self.outs, to), ins=moved(self.ins, to))


@dataclass(frozen=True)
class Trace:
    instructions: list[Instruction]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    def lifetimes(self) -> dict[Buffer, list[int]]:
        """The first and last instruction at which each buffer is live."""
        spans = {buffer: [0, 0] for buffer in buffers(self.inputs)}
        for at, instruction in enumerate(self.instructions):
            for buffer in instruction.touched():
                spans.setdefault(buffer, [at, at])[1] = at
        for buffer in buffers(self.outputs):
            spans.setdefault(buffer, [0, 0])[1] = len(self.instructions)
        return spans


class Uses:
    """Where each buffer is written and read. An output of the trace is read after its end."""

    def __init__(self, trace: Trace) -> None:
        self.writes: dict[Buffer, list[int]] = {}
        self.reads: dict[Buffer, list[int]] = {}
        for at, instruction in enumerate(trace.instructions):
            for buffer in buffers(instruction.outs):
                self.writes.setdefault(buffer, []).append(at)
            for buffer in buffers(instruction.ins):
                self.reads.setdefault(buffer, []).append(at)
        for buffer in buffers(trace.outputs):
            self.reads.setdefault(buffer, []).append(len(trace.instructions))

    def only_writer(self, buffer: Any) -> int | None:
        writes = self.writes.get(buffer, ())
        return writes[0] if len(writes) == 1 else None
