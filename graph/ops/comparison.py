"""Comparisons and logic. They give bool, and have no gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph.core.op import float_type, result_type
from graph.core.value import Value
from graph.engines.dtypes import BOOL, FLOAT64, INT64, is_float
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Tensor
from graph.ops.elementwise import Elementwise, binary, unary
from graph.ops.samples import binary_samples, booleans, fractions, integers, on_tensors

__all__ = [
    "equal",
    "greater",
    "greater_equal",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "not_equal",
]


class Predicate(Elementwise):
    def result_type(self, operands: Sequence[Any]) -> np.dtype:
        return BOOL

    def working_type(self, operands: Sequence[Any], result: np.dtype) -> np.dtype:
        dtype = result_type(*operands)
        if not is_float(dtype):
            return INT64
        # Integers are compared with a Python float in float64, since float32 would make
        # large neighbouring integers equal.
        has_floats = any(isinstance(x, Tensor) and is_float(x.dtype) for x in operands)
        return dtype if has_floats else FLOAT64


class BoolOperator(Predicate):
    """`&`, `|`, `^` or `~`. It refuses integers, on which NumPy's operators work bit by bit."""

    def result_type(self, operands: Sequence[Any]) -> np.dtype:
        if (dtype := result_type(*operands)) != BOOL:
            raise GraphError(
                f"the operator takes bools, not {dtype}: compare first, or use "
                f"ops.logical_{self.name}"
            )
        return BOOL


class FloatTest(Predicate):
    """A test of what kind of float each element is. Every integer is a finite one."""

    def working_type(self, operands: Sequence[Any], result: np.dtype) -> np.dtype:
        return float_type(*operands)


def _floats_of_every_kind(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.asarray(rng.choice([-1.5, 0.0, 1e30, np.inf, -np.inf, np.nan], shape))


def _comparison(name: str, torch_name: str) -> Callable[[Any, Any], Value]:
    samples = binary_samples(fractions(0.1, 0.4), fractions(0.6, 0.9), exact=integers(-1, 1))
    return binary(Predicate(name, a=None, b=None), samples, twin=on_tensors(torch_name))


def _logic(name: str) -> Callable[[Any, Any], Value]:
    samples = binary_samples(booleans, booleans, exact=integers(-1, 1))
    return binary(Predicate(name, a=None, b=None), samples)


equal = _comparison("equal", "eq")
not_equal = _comparison("not_equal", "ne")
less = _comparison("less", "lt")
less_equal = _comparison("less_equal", "le")
greater = _comparison("greater", "gt")
greater_equal = _comparison("greater_equal", "ge")

isnan = unary(FloatTest("isnan", x=None), _floats_of_every_kind, "True for NaN.")
isinf = unary(FloatTest("isinf", x=None), _floats_of_every_kind, "True for either infinity.")
isfinite = unary(
    FloatTest("isfinite", x=None), _floats_of_every_kind, "False for NaN and the infinities."
)

logical_and = _logic("logical_and")
logical_or = _logic("logical_or")
logical_xor = _logic("logical_xor")
logical_not = unary(Predicate("logical_not", x=None), booleans)

for _name in ("and", "or", "xor"):
    _op = BoolOperator(_name, f"logical_{_name}(a, b)", a=None, b=None)
    binary(_op, binary_samples(booleans, booleans), twin=on_tensors(f"bitwise_{_name}"))
unary(BoolOperator("not", "logical_not(x)", x=None), booleans, twin=on_tensors("bitwise_not"))
