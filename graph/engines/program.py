"""Elementwise programs: what the `map` kernel and a matmul's epilogue run.

One op is a program of one step, and a fused chain is a longer one. Each step rounds as it would
alone, so fusion cannot change a bit.
"""

from __future__ import annotations

import struct
from functools import lru_cache

import numpy as np

from graph.engines import _kernels
from graph.engines.dtypes import DTYPE_TABLE, INT64, widened

MAX_INPUTS, MAX_CONSTANTS = _kernels.MAX_INPUTS, _kernels.MAX_CONSTANTS
MAX_STEPS, MAX_OUTPUTS, MAX_ARITY = _kernels.MAX_STEPS, _kernels.MAX_OUTPUTS, _kernels.MAX_ARITY
FORMULA_IDS = {name: number for number, name in enumerate(_kernels.FORMULAS)}
ARITIES = dict(zip(_kernels.FORMULAS, _kernels.FORMULA_ARITIES))
INTEGER_FORMULAS = frozenset(_kernels.INTEGER_FORMULAS)
_TRUTH_VALUED = frozenset(
    {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
    | {"logical_and", "logical_or", "logical_xor", "logical_not"}
)
ROUNDINGS = {"bfloat16": "round_to_bfloat16"}
"""By a narrow dtype's name, the formula that rounds a register as a store in it would."""

ProgramStep = tuple[str, tuple[int, ...]]  # a formula, and the registers that it reads


class Program(bytes):
    """Registers are numbered: the inputs, then the constants, then the result of each step.

    All have type `dtype` (float32, float64 or int64); loads and stores convert, and a stored bool
    is `register != 0`. The bytes are the `pk_program` of shared/program.h.
    """

    dtype: np.dtype
    inputs: int
    constants: tuple[float, ...]
    steps: tuple[ProgramStep, ...]
    outputs: tuple[int, ...]

    def __new__(
        cls,
        dtype: np.dtype,
        inputs: int,
        constants: tuple[float, ...],
        steps: tuple[ProgramStep, ...],
        outputs: tuple[int, ...],
    ) -> Program:
        _check(dtype, inputs, constants, steps, outputs)
        number = "q" if dtype == INT64 else "d"
        words = [DTYPE_TABLE[dtype].id, inputs, len(constants), len(steps), len(outputs)]
        words += _padded(outputs, MAX_OUTPUTS)
        for formula, args in steps:
            words += (FORMULA_IDS[formula], *_padded(args, MAX_ARITY))
        words += [0] * (1 + MAX_ARITY) * (MAX_STEPS - len(steps))
        layout = f"{MAX_CONSTANTS}{number}{len(words)}i0q"
        self = super().__new__(cls, struct.pack(layout, *_padded(constants, MAX_CONSTANTS), *words))
        self.dtype, self.inputs, self.constants = dtype, inputs, constants
        self.steps, self.outputs = steps, outputs
        return self

    def stores_exactly(self, output: int, dtype: np.dtype) -> bool:
        """Whether an output, stored as this dtype and loaded again, is what its register holds."""
        step = self.outputs[output] - self.inputs - len(self.constants)
        is_truth = step >= 0 and self.steps[step][0] in _TRUTH_VALUED
        return dtype == self.dtype or is_truth

    def __repr__(self) -> str:
        return "+".join(formula for formula, _ in self.steps) or ("copy" if self.inputs else "fill")

    __str__ = __repr__


def _check(
    dtype: np.dtype,
    inputs: int,
    constants: tuple[float, ...],
    steps: tuple[ProgramStep, ...],
    outputs: tuple[int, ...],
) -> None:
    """The kernels trust a program's bytes, so every count and register is checked here."""
    for what, count, limit in (
        ("inputs", inputs, MAX_INPUTS),
        ("constants", len(constants), MAX_CONSTANTS),
        ("steps", len(steps), MAX_STEPS),
        ("outputs", len(outputs), MAX_OUTPUTS),
    ):
        if count > limit:
            raise ValueError(f"a program has at most {limit} {what}, not {count}")
    registers = inputs + len(constants)
    for formula, args in steps:
        if formula not in ARITIES:
            raise ValueError(f"formulas.h has no formula {formula}")
        if dtype == INT64 and formula not in INTEGER_FORMULAS:
            raise ValueError(f"{formula} has no integer form")
        if len(args) != ARITIES[formula]:
            raise ValueError(f"{formula} takes {ARITIES[formula]} operands, not {len(args)}")
        if min(args) < 0 or max(args) >= registers:
            raise ValueError(f"{formula} reads registers {args}, but only {registers} come before")
        registers += 1
    if outputs and (min(outputs) < 0 or max(outputs) >= registers):
        raise ValueError(f"a program of {registers} registers cannot store {outputs}")


def _padded(items: tuple, length: int) -> tuple:
    return (*items, *[0] * (length - len(items)))


def single(formula: str | None, dtype: np.dtype, operands: tuple[float | None, ...]) -> Program:
    """One formula on operands that are constants or, where None, the next input.

    With no formula the one operand is the output: a copy, a cast or a fill. For a narrow `dtype`,
    the program has its compute dtype.
    """
    # 0.0 and -0.0 are one key to a cache, so a program with a zero in it is made afresh.
    return (_single.__wrapped__ if 0 in operands else _single)(formula, dtype, operands)


@lru_cache(maxsize=4096)
def _single(formula: str | None, dtype: np.dtype, operands: tuple[float | None, ...]) -> Program:
    dtype, number = widened(dtype), int if dtype == INT64 else float
    constants = tuple(number(operand) for operand in operands if operand is not None)
    inputs = len(operands) - len(constants)
    if formula is None:
        return Program(dtype, inputs, constants, (), (0,))
    next_input, next_constant = iter(range(inputs)), iter(range(inputs, len(operands)))
    args = tuple(next(next_input if operand is None else next_constant) for operand in operands)
    return Program(dtype, inputs, constants, ((formula, args),), (len(operands),))
