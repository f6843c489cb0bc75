"""A trace: a flat list of instructions over buffers that have no memory yet.

Once an instruction has read an element that it does not also write, nothing writes that element
again. So a pass may move or repeat any pure instruction, though not past a write to lasting state
that it reads.

Lasting state is memory that outlives the trace, such as a parameter. The last instructions make
nearly all writes to it, until `passes/early_updates.py` moves them up. Only a write in place, as to
a key-value cache, is recorded earlier.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Tensor

ALIGNMENT = 64
MAX_UNROLLED = 1 << 16
"""The most launches that a loop may become. Each takes some KiB for as long as its plan lasts."""

# Instructions that are no kernel, by what stands in `Launch.kernel`.
HOST = "python"
"""Calls `function`. Its one param says whether that may keep its inputs."""
PIN, UNPIN = "pin", "unpin"
"""A saver, the first param, saves the inputs or lets go of them."""
LOOP = "loop"
"""Repeats other instructions. Its one param is a `Loop`."""
KEEP = "keep"
"""Does nothing, but the inputs must be in memory at this point."""


class Buffer:
    __slots__ = ("label", "nbytes", "original")

    def __init__(self, nbytes: int, label: str, *, original: Buffer | None = None) -> None:
        self.nbytes, self.label = nbytes, label
        self.original = original
        """The buffer that first had its value, if the compiler has that made again."""

    @property
    def footprint(self) -> int:
        return -(-self.nbytes // ALIGNMENT) * ALIGNMENT


def buffers(operands: Sequence[Any]) -> list[Buffer]:
    """The planned buffers under some operands, leaving out lasting state."""
    found = []  # planning calls this more than anything, and a loop is quicker than a comprehension
    for t in operands:
        if isinstance(t, Tensor) and type(t.buffer) is Buffer:
            found.append(t.buffer)
    return found


def lasting(operands: Sequence[Any]) -> list[Any]:
    """The buffers of the operands that are lasting state."""
    return [t.buffer for t in operands if isinstance(t, Tensor) and type(t.buffer) is not Buffer]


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


def is_kernel(it: Launch) -> bool:
    return it.kernel in KERNELS


def has_only_kernels(it: Launch) -> bool:
    """Whether it is a kernel, or a loop that calls no Python."""
    return is_kernel(it) or (it.kernel == LOOP and it.params[0].body.only_kernels)


def can_unroll(it: Launch) -> bool:
    """Whether it is a loop that C cannot replay, and that a compiled step writes out instead."""
    if it.kernel != LOOP or it.params[0].body.replay:
        return False
    return has_only_kernels(it) and _launch_count(it) <= MAX_UNROLLED


def _launch_count(it: Launch) -> int:
    if it.kernel != LOOP:
        return 1
    return it.params[0].count * sum(map(_launch_count, it.params[0].body.launches))


def writes_state(it: Launch) -> bool:
    return bool(lasting(it.outs))


def is_pure(it: Launch) -> bool:
    """Whether its only effect is to write planned buffers, from its inputs alone."""
    kernel = KERNELS.get(it.kernel)
    return not (kernel is None or kernel.updates or it.phase is Phase.UPDATE or writes_state(it))


def is_elementwise(it: Launch) -> bool:
    return is_kernel(it) and KERNELS[it.kernel].elementwise


def is_copy(it: Launch) -> bool:
    if not is_elementwise(it) or len(it.ins) != 1 or len(it.outs) != 1:
        return False
    return not it.params[0].steps and it.outs[0].spec == it.ins[0].spec


def indexes_a_table(it: Launch) -> bool:
    """Whether it gathers from a table or scatters into one."""
    return is_kernel(it) and KERNELS[it.kernel].checks in ("index", "id")


def bytes_moved(it: Launch) -> int:
    """The bytes that it reads and writes, counting a broadcast operand once, and of a tensor that
    it indexes only the elements that it picks."""
    tensors = [t for t in (*it.outs, *it.ins) if isinstance(t, Tensor)]
    sizes = [min(t.nbytes, t.buffer.nbytes) for t in tensors]
    if indexes_a_table(it):
        picked = it.ins[-1] if KERNELS[it.kernel].updates else it.outs[0]
        sizes = [min(size, picked.size * t.dtype.itemsize) for size, t in zip(sizes, tensors)]
    return sum(sizes)


def flops_of(it: Launch) -> float:
    if it.kernel == LOOP:
        return it.params[0].count * sum(map(flops_of, it.params[0].body.launches))
    count = is_kernel(it) and KERNELS[it.kernel].flops
    return count(it.outs, it.ins, it.params) if count else 0.0


def touched(it: Launch) -> list[Buffer]:
    return buffers((*it.outs, *it.ins, it.scratch))


def renamed(it: Launch, to: Mapping[Buffer, Buffer]) -> Launch:
    if to.keys().isdisjoint(touched(it)):
        return it
    return it.with_operands(moved(it.outs, to), moved(it.ins, to), it.scratch)


Places = Mapping[Any, tuple[Any, int]]
"""By buffer: another that holds it, and at which byte."""


def relocated(it: Launch, places: Places) -> Launch:
    def inside(t: Any) -> Any:
        if not isinstance(t, Tensor) or t.buffer not in places:
            return t
        buffer, start = places[t.buffer]
        return Tensor(buffer, start // t.dtype.itemsize + t.offset, t.shape, t.strides, t.dtype)

    return it.with_operands((*map(inside, it.outs),), (*map(inside, it.ins),), inside(it.scratch))


@dataclass(frozen=True)
class Trace:
    instructions: list[Launch]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    seed: Tensor | None = None
    """The gradient of the first output, if the caller gives it."""
    input_gradients: tuple[Tensor, ...] = ()
    parameter_gradients: tuple[Tensor, ...] = ()

    @property
    def results(self) -> tuple[Tensor, ...]:
        """All that is read after its end."""
        return *self.outputs, *self.input_gradients, *self.parameter_gradients

    def lifetimes(self) -> dict[Buffer, list[int]]:
        """The first and last instruction at which each buffer is live."""
        spans = {buffer: [0, 0] for buffer in buffers(self.inputs)}
        if self.seed is not None:
            phases = [it.phase for it in self.instructions]
            start = phases.index(Phase.BACKWARD) if Phase.BACKWARD in phases else len(phases)
            spans[self.seed.buffer] = [start, start]
        for at, it in enumerate(self.instructions):
            for t in (*it.outs, *it.ins, it.scratch):
                if isinstance(t, Tensor) and type(t.buffer) is Buffer:
                    spans.setdefault(t.buffer, [at, at])[1] = at
        for buffer in buffers(self.results):
            spans.setdefault(buffer, [0, 0])[1] = len(self.instructions)
        return spans


class Uses:
    """Where each buffer is written and read. A result of the trace is read after its end."""

    def __init__(self, trace: Trace) -> None:
        self.writes: dict[Buffer, list[int]] = {}
        self.reads: dict[Buffer, list[int]] = {}
        for at, it in enumerate(trace.instructions):
            for uses, operands in (self.writes, it.outs), (self.reads, it.ins):
                for t in operands:
                    if isinstance(t, Tensor) and type(t.buffer) is Buffer:
                        uses.setdefault(t.buffer, []).append(at)
        for buffer in buffers(trace.results):
            self.reads.setdefault(buffer, []).append(len(trace.instructions))

    def only_writer(self, buffer: Any) -> int | None:
        writes = self.writes.get(buffer, ())
        return writes[0] if len(writes) == 1 else None
