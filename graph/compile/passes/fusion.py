"""Joins an elementwise launch to the launch that feeds it, so that the values between them stay in
cache. That launch is another elementwise one, or one that takes an epilogue or an addend.

The joined program runs the same steps on the same values, so no bit changes. Where a value would
have passed through a narrow dtype, a step rounds it as the store would have.
"""

from __future__ import annotations

import struct
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from graph.compile.ir import (
    HOST,
    Buffer,
    Trace,
    Uses,
    buffers,
    fills,
    is_elementwise,
    is_pure,
    writes_state,
)
from graph.engines import program as limits
from graph.engines.dtypes import is_narrow, widened
from graph.engines.kernels import KERNELS, Kernel
from graph.engines.launch import Launch
from graph.engines.program import Program
from graph.engines.tensor import Shape, Tensor

# A map moves up to its producer, and its outputs are live from there. Over a long way that would
# cost more memory than it saves, and could undo a checkpoint.
_REACH = 12

_INPUTS, _CONSTANTS, _STEPS = range(3)  # the banks of registers, in the order of their numbers
_Register = tuple[int, int]


def fuse(trace: Trace) -> Trace:
    uses = Uses(trace)
    readers = Counter({buffer: len(reads) for buffer, reads in uses.reads.items()})
    code: list[Launch] = []
    written_at: dict[Buffer, int] = {}
    start = 0  # nothing moves across a call or a write to state, which may change what a map reads
    for it in trace.instructions:
        # Only the writer of the latest input has all the others ready.
        at = max((written_at.get(buffer, -1) for buffer in buffers(it.ins)), default=-1)
        near = at >= max(start, len(code) - _REACH) and it.phase is code[at].phase
        if near and is_elementwise(it) and (joined := _join(code[at], it, uses, readers)):
            readers.subtract(buffers((*code[at].ins, *it.ins)))
            readers.update(buffers(joined.ins))
            code[at] = joined
        else:
            at = len(code)
            code.append(it)
            start = len(code) if it.kernel == HOST or writes_state(it) else start
        written_at.update(dict.fromkeys(buffers(it.outs), at))
    return replace(trace, instructions=code)


def fuse_runs(trace: Trace) -> Trace:
    """Joins maps of one shape that follow each other, whether or not one feeds the next. No launch
    moves, so the result may be made to write over what it reads."""
    uses, pending, code = Uses(trace), trace.instructions, []
    start = 0
    while start < len(pending):
        stop, joined = _end_of_run(pending, start, uses), None
        while stop > start + 1 and not (joined := _join_run(pending[start:stop], stop, uses)):
            stop -= 1
        code.append(joined or pending[start])
        start = max(stop, start + 1)
    return replace(trace, instructions=code)


def _end_of_run(code: list[Launch], start: int, uses: Uses) -> int:
    first, stop = code[start], min(len(code), start + limits.MAX_STEPS + limits.MAX_OUTPUTS)
    held: dict[Buffer, bool] = {}
    for at, it in enumerate(code[start:stop], start):
        if not (is_elementwise(it) and _movable(it, uses)):
            return at
        program, shape = it.params[0], it.outs[0].shape
        if (program.dtype, shape) != (first.params[0].dtype, first.outs[0].shape):
            return at
        fed = [t for t in it.ins if t.buffer in held]
        if not all(held[t.buffer] and fills(t) and t.shape == shape for t in fed):
            return at
        held |= {t.buffer: _can_forward(program, i, t) for i, t in enumerate(it.outs)}
    return stop


def _join_run(run: list[Launch], stop: int, uses: Uses) -> Launch | None:
    joined = _ProgramBuilder()
    made: dict[Buffer, tuple[Tensor, _Register]] = {}
    for it in run:
        inputs = [
            joined.as_stored(*made[t.buffer]) if t.buffer in made else joined.input(t)
            for t in it.ins
        ]
        made |= {t.buffer: (t, r) for t, r in zip(it.outs, joined.append(it.params[0], inputs))}
    stores = [made[buffer] for buffer in made if uses.reads.get(buffer, [0])[-1] >= stop]
    program = joined.build(run[0].params[0].dtype, [register for _, register in stores])
    if program is None:
        return None
    outs = tuple(t for t, _ in stores)
    return replace(run[0], outs=outs, ins=tuple(joined.tensors()), params=(program,))


def _join(first: Launch, second: Launch, uses: Uses, readers: Counter[Buffer]) -> Launch | None:
    if not (_movable(first, uses) and _movable(second, uses)):
        return None
    kernel = KERNELS[first.kernel]
    if kernel.addend is not None:
        return _join_addend(first, kernel.addend, second, readers)
    if kernel.elementwise or kernel.takes_epilogue:
        return _join_programs(first, kernel, second, readers)
    return None


def _can_forward(program: Program, output: int, t: Tensor) -> bool:
    """Whether a register can stand for what a later map would load from this output."""
    if is_narrow(t.dtype):
        return widened(t.dtype) == program.dtype
    return program.stores_exactly(output, t.dtype)


def _movable(it: Launch, uses: Uses) -> bool:
    if not is_pure(it):
        return False
    outs = [out for out in it.outs if out is not None]
    return all(fills(out) and uses.only_writer(out.buffer) is not None for out in outs)


def _join_addend(
    first: Launch, position: int, add: Launch, readers: Counter[Buffer]
) -> Launch | None:
    """Has `first` add the other operand of `add`, such as a residual connection's gradient."""
    out, program = first.outs[0], add.params[0]
    if out is None or first.ins[position] is not None:
        return None
    if program != limits.single("add", out.dtype, (None, None)):
        return None
    if any(t.spec != (add.outs[0].shape, out.dtype) or not fills(t) for t in (*add.ins, *add.outs)):
        return None
    others = [t for t in add.ins if t.buffer not in buffers(first.outs)]
    if len(others) != 1 or out.buffer not in buffers(add.ins) or readers[out.buffer] != 1:
        return None
    ins = list(first.ins)
    ins[position] = others[0].view(out.shape)
    return replace(first, outs=(add.outs[0].view(out.shape), *first.outs[1:]), ins=tuple(ins))


def _join_programs(
    first: Launch, kernel: Kernel, second: Launch, readers: Counter[Buffer]
) -> Launch | None:
    """Appends the program of `second` to that of `first`, which may have none yet."""
    head: Program = first.params[0] or Program(widened(first.outs[0].dtype), 1, (), (), (0,))
    tail: Program = second.params[0]
    shape, tail_shape = first.outs[0].shape, second.outs[0].shape
    if head.dtype != tail.dtype or first.outs[0].size != second.outs[0].size:
        return None

    joined = _ProgramBuilder()
    head_inputs = [joined.input(None)] if kernel.takes_epilogue else []
    head_inputs += map(joined.input, first.ins[kernel.own_inputs :])
    made = {out.buffer: (out, r) for out, r in zip(first.outs, joined.append(head, head_inputs))}
    exact = {t.buffer for at, t in enumerate(first.outs) if _can_forward(head, at, t)}
    tail_inputs = []
    for t in second.ins:
        if t.buffer in made:
            out, register = made[t.buffer]
            if not fills(t) or t.size != out.size or t.buffer not in exact:
                return None
            tail_inputs.append(joined.as_stored(out, register))
        elif (view := _in_shape(t, tail_shape, shape)) is not None:
            tail_inputs.append(joined.input(view))
        else:
            return None

    consumed = Counter(buffers(second.ins))
    stores = [(t, r) for t, r in made.values() if readers[t.buffer] > consumed[t.buffer]]
    stores += [(t.view(shape), r) for t, r in zip(second.outs, joined.append(tail, tail_inputs))]
    if kernel.takes_epilogue and widened(stores[0][0].dtype) != head.dtype:
        return None  # the first output also holds the kernel's partial sums
    if (program := joined.build(head.dtype, [register for _, register in stores])) is None:
        return None
    ins = (*first.ins[: kernel.own_inputs], *joined.tensors())
    return replace(first, outs=tuple(t for t, _ in stores), ins=ins, params=(program,))


class _ProgramBuilder:
    """Chains programs. A register is (its bank, its index there) until all are counted. Inputs and
    constants that two programs have in common get one register."""

    def __init__(self) -> None:
        self._inputs: dict[Any, tuple[int, Tensor | None]] = {}
        self._constants: dict[bytes, tuple[int, float]] = {}
        self._steps: list[tuple[str, list[_Register]]] = []

    def input(self, t: Tensor | None) -> _Register:
        """None stands for the result of the kernel whose epilogue this is."""
        key = None if t is None else (id(t.buffer), t.offset, t.shape, t.strides, t.dtype)
        return _INPUTS, self._inputs.setdefault(key, (len(self._inputs), t))[0]

    def as_stored(self, t: Tensor, register: _Register) -> _Register:
        """A register with the value that `t` would hold if this one were stored there."""
        if not is_narrow(t.dtype):
            return register
        formula = limits.ROUNDINGS[t.dtype.name]
        if (formula, [register]) not in self._steps:
            self._steps.append((formula, [register]))
        return _STEPS, self._steps.index((formula, [register]))

    def tensors(self) -> list[Tensor]:
        return [t for _, t in self._inputs.values() if t is not None]

    def append(self, program: Program, inputs: list[_Register]) -> list[_Register]:
        """Adds a program's steps, and returns the registers of its outputs."""
        registers = [*inputs, *map(self._constant, program.constants)]
        for formula, args in program.steps:
            registers.append((_STEPS, len(self._steps)))
            self._steps.append((formula, [registers[arg] for arg in args]))
        return [registers[output] for output in program.outputs]

    def build(self, dtype: np.dtype, outputs: list[_Register]) -> Program | None:
        """None if it is larger than a program may be."""
        inputs, constants = len(self._inputs), tuple([c for _, c in self._constants.values()])
        if (
            inputs > limits.MAX_INPUTS
            or len(constants) > limits.MAX_CONSTANTS
            or len(self._steps) > limits.MAX_STEPS
            or len(outputs) > limits.MAX_OUTPUTS
        ):
            return None
        starts = 0, inputs, inputs + len(constants)

        def numbered(registers: list[_Register]) -> tuple[int, ...]:
            return tuple([starts[bank] + index for bank, index in registers])

        steps = tuple([(formula, numbered(args)) for formula, args in self._steps])
        return Program(dtype, inputs, constants, steps, numbered(outputs))

    def _constant(self, number: float) -> _Register:
        key = struct.pack("d" if isinstance(number, float) else "q", number)  # 0.0 is not -0.0
        return _CONSTANTS, self._constants.setdefault(key, (len(self._constants), number))[0]


def _in_shape(t: Tensor, old: Shape, new: Shape) -> Tensor | None:
    """An operand of a map over `old`, as an operand of the same map over `new`."""
    return t if old == new else t.broadcast(old).view(new)
