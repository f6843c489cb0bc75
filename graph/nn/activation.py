"""Activations and dropout, as layers.

`inplace` is there for code written for PyTorch. It changes nothing: a value is never modified, and
a plan reuses memory by itself.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from graph import ops
from graph.core.leaves import as_value
from graph.core.value import Value
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape
from graph.nn.module import Module
from graph.nn.shapes import reshape_by
from graph.ops.arguments import check_float, check_nonnegative


class _Activation(Module):
    _function: ClassVar[Callable[..., Value]]
    _options: ClassVar[tuple[str, ...]] = ()
    """The fields that the function takes after its operand."""

    def forward(self, x: Any) -> Value:
        return type(self)._function(x, *[getattr(self, field) for field in self._options])


@dataclass(eq=False)
class ReLU(_Activation):
    _function = ops.relu
    inplace: bool = False


@dataclass(eq=False)
class ReLU6(_Activation):
    _function = ops.relu6
    inplace: bool = False


@dataclass(eq=False)
class LeakyReLU(_Activation):
    _function, _options = ops.leaky_relu, ("negative_slope",)
    negative_slope: float = 0.01
    inplace: bool = False


@dataclass(eq=False)
class ELU(_Activation):
    _function, _options = ops.elu, ("alpha",)
    alpha: float = 1.0
    inplace: bool = False


@dataclass(eq=False)
class SELU(_Activation):
    _function = ops.selu
    inplace: bool = False


@dataclass(eq=False)
class GELU(_Activation):
    _function, _options = ops.gelu, ("approximate",)
    approximate: str = "none"


@dataclass(eq=False)
class SiLU(_Activation):
    _function = ops.silu
    inplace: bool = False


@dataclass(eq=False)
class Mish(_Activation):
    _function = ops.mish
    inplace: bool = False


@dataclass(eq=False)
class Sigmoid(_Activation):
    _function = ops.sigmoid


@dataclass(eq=False)
class LogSigmoid(_Activation):
    _function = ops.logsigmoid


@dataclass(eq=False)
class Tanh(_Activation):
    _function = ops.tanh


@dataclass(eq=False)
class Softplus(_Activation):
    _function, _options = ops.softplus, ("beta", "threshold")
    beta: float = 1.0
    threshold: float = 20.0


@dataclass(eq=False)
class Hardtanh(_Activation):
    _function, _options = ops.hardtanh, ("min_val", "max_val")
    min_val: float = -1.0
    max_val: float = 1.0
    inplace: bool = False


@dataclass(eq=False)
class Hardsigmoid(_Activation):
    _function = ops.hardsigmoid
    inplace: bool = False


@dataclass(eq=False)
class Hardswish(_Activation):
    _function = ops.hardswish
    inplace: bool = False


@dataclass(eq=False)
class Softmax(_Activation):
    _function, _options = ops.softmax, ("dim",)
    dim: int


@dataclass(eq=False)
class LogSoftmax(_Activation):
    _function, _options = ops.log_softmax, ("dim",)
    dim: int


@dataclass(eq=False)
class Dropout(_Activation):
    _function, _options = ops.dropout, ("p",)
    p: float = 0.5
    inplace: bool = False

    def __post_init__(self) -> None:
        check_nonnegative(self.p, "Dropout: p", most=1)


def _along_channels(slopes: Shape, x: Shape) -> Shape:
    if slopes == (1,):
        return ()
    if slopes != x[1:2]:
        raise GraphError(f"x must be (batch, {slopes[0]}, ...), not shape {x}")
    return (*slopes, *[1] * (len(x) - 2))


class PReLU(Module):
    """A leaky ReLU that learns one slope, or one for each channel."""

    _shown = ("num_parameters",)

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        *,
        name: str | None = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(name, dtype)
        (self.num_parameters,) = shape = self._shape(num_parameters)
        self.weight = self._parameter("weight", np.full(shape, check_float(init, "PReLU: init")))

    def forward(self, x: Any) -> Value:
        x = as_value(x, "PReLU")
        return self._named(ops.where(x > 0, x, x * reshape_by(_along_channels, self.weight, x)))
