"""Joins a map to the map, matmul or norm gradient that feeds it, so that the values between stay
in cache.

The joined program runs the same steps on the same values, so no bit changes.
"""

from __future__ import annotations

import struct
from collections import Counter
from dataclasses import replace
from typing import Any

from graph.compile.ir import (
    Buffer,
    Trace,
    Uses,
    buffers,
    fills,
    is_pure,
)
from graph.engines import program as limits
from graph.engines.launch import Launch
from graph.engines.program import Program, Step
from graph.engines.tensor import Shape, Tensor

# A map moves up to its producer, and its outputs are live from there. Over a long way that would
# cost more memory than it saves, and could undo a checkpoint.
_REACH = 12


def fuse(trace: Trace) -> Trace:
    uses = Uses(trace)
    readers = Counter({buffer: len(reads) for buffer, reads in uses.reads.items()})
    code: list[Launch] = []
    written_at: dict[Buffer, int] = {}
    for it in trace.instructions:
        # Only the writer of the latest input has all the others ready.
        at = max((written_at.get(buffer, -1) for buffer in buffers(it.ins)), default=-1)
        near = (
            it.kernel == "map" and at >= max(0, len(code) - _REACH) and it.phase is code[at].phase
        )
        movable = near and _movable(it, uses) and _movable(code[at], uses)
        join = _join_addend if movable and code[at].kernel == "norm_grad" else _join
        if movable and (joined := join(code[at], it, readers)):
            readers.subtract(buffers((*code[at].ins, *it.ins)))
            readers.update(buffers(joined.ins))
            code[at] = joined
        else:
            at = len(code)
            code.append(it)
        written_at.update(dict.fromkeys(buffers(it.outs), at))
    return replace(trace, instructions=code)


def _movable(it: Launch, uses: Uses) -> bool:
    if it.kernel not in ("map", "matmul", "norm_grad") or not is_pure(it):
        return False
    return all(fills(out) and uses.only_writer(out.buffer) is not None for out in it.outs if out)


def _join_addend(first: Launch, add: Launch, readers: Counter[Buffer]) -> Launch | None:
    """A norm's gradient takes no program, but can add the gradient of a residual connection."""
    dx, program = first.outs[0], add.params[0]
    if not dx or first.ins[-1] or program != limits.single("add", dx.dtype, (None, None)):
        return None
    if any(t.spec != (add.outs[0].shape, dx.dtype) or not fills(t) for t in (*add.ins, *add.outs)):
        return None
    others = [t for t in add.ins if t.buffer not in buffers(first.outs)]
    if len(others) != 1 or dx.buffer not in buffers(add.ins) or readers[dx.buffer] != 1:
        return None
    outs = add.outs[0].view(dx.shape), *first.outs[1:]
    return replace(first, outs=outs, ins=(*first.ins[:-1], others[0].view(dx.shape)))


def _join(first: Launch, second: Launch, readers: Counter[Buffer]) -> Launch | None:
    is_matmul = first.kernel == "matmul"
    head: Program = first.params[0] or Program(first.outs[0].dtype, 1, (), (), (0,))
    tail: Program = second.params[0]
    shape, tail_shape = first.outs[0].shape, second.outs[0].shape
    if head.dtype != tail.dtype or first.outs[0].size != second.outs[0].size:
        return None

    # Each register gets a key; inputs and constants that both programs have then share one.
    made = {out.buffer: (out, register) for out, register in zip(first.outs, head.outputs)}
    head_inputs = ["product", *map(_key, first.ins[2:])] if is_matmul else [*map(_key, first.ins)]
    tensors = {_key(t): t for t in first.ins[2 * is_matmul :]}
    head_keys = _register_keys(head, head_inputs, 0)
    tail_inputs = []
    for t in second.ins:
        if t.buffer in made:
            out, register = made[t.buffer]
            # A stored value is the register's only if the store did not convert it.
            if not fills(t) or t.size != out.size or out.dtype != head.dtype:
                return None
            tail_inputs.append(head_keys[register])
        elif (view := _in_shape(t, tail_shape, shape)) is not None:
            tensors.setdefault(_key(view), view)
            tail_inputs.append(_key(view))
        else:
            return None
    tail_keys = _register_keys(tail, tail_inputs, len(head.steps))

    consumed = Counter(buffers(second.ins))
    stores = [(t, head_keys[r]) for t, r in made.values() if readers[t.buffer] > consumed[t.buffer]]
    stores += [(t.view(shape), tail_keys[r]) for t, r in zip(second.outs, tail.outputs)]
    constants = {_constant_key(c): c for c in (*head.constants, *tail.constants)}
    steps = [(f, [head_keys[r] for r in args]) for f, args in head.steps]
    steps += [(f, [tail_keys[r] for r in args]) for f, args in tail.steps]
    inputs = ["product"] * is_matmul + [*tensors]
    if (
        len(inputs) > limits.MAX_INPUTS
        or len(constants) > limits.MAX_CONSTANTS
        or len(steps) > limits.MAX_STEPS
        or len(stores) > limits.MAX_OUTPUTS
        or (is_matmul and stores[0][0].dtype != head.dtype)  # it holds the partial sums
    ):
        return None

    number = {key: n for n, key in enumerate([*inputs, *constants, *range(len(steps))])}
    numbered: list[Step] = [(f, tuple(number[key] for key in args)) for f, args in steps]
    outputs = tuple(number[key] for _, key in stores)
    program = Program(head.dtype, len(inputs), (*constants.values(),), (*numbered,), outputs)
    ins = (*first.ins[: 2 * is_matmul], *tensors.values())
    return replace(first, outs=tuple(t for t, _ in stores), ins=ins, params=(program,))


def _key(t: Tensor) -> tuple[Any, ...]:
    return id(t.buffer), t.offset, t.shape, t.strides, t.dtype


def _constant_key(constant: float) -> bytes:
    return struct.pack("d" if isinstance(constant, float) else "q", constant)  # 0.0 is not -0.0


def _register_keys(program: Program, inputs: list[Any], first_step: int) -> list[Any]:
    steps = range(first_step, first_step + len(program.steps))
    return [*inputs, *map(_constant_key, program.constants), *steps]


def _in_shape(t: Tensor, old: Shape, new: Shape) -> Tensor | None:
    """An operand of a map over `old`, as an operand of the same map over `new`."""
    return t if old == new else t.broadcast(old).view(new)
