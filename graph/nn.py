"""Layers: parameters, initialised as PyTorch's are, with the op that uses them.

Weights are drawn from `rng` (a NumPy Generator or a seed). Without one they come from a stream that
starts the same in every process, and that `manual_seed` restarts.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import Any

import numpy as np

from graph import ops
from graph.core.parameter import Parameter
from graph.core.value import Value
from graph.engines.arrays import check_shape, held_as
from graph.engines.dtypes import is_float
from graph.engines.errors import GraphError
from graph.ops.arguments import check_count, check_int, check_pair
from graph.ops.batch_norm import SpatialBatchNorm, apply_batch_norm

Rng = np.random.Generator | int | None
_stream = np.random.default_rng(0)


def manual_seed(seed: int) -> None:
    global _stream
    _stream = np.random.default_rng(seed)


def _generator(rng: Rng) -> np.random.Generator:
    return _stream if rng is None else np.random.default_rng(rng)


class Layer:
    """`name` prefixes the names of the layer's parameters, and names its nodes."""

    def __init__(self, name: str | None, dtype: Any) -> None:
        self.name = name
        self._dtype = held_as(dtype, type(self).__name__)
        if not is_float(self._dtype):
            raise GraphError(f"{type(self).__name__}: parameters are floats, not {dtype}")

    def parameters(self) -> list[Parameter]:
        return [field for field in vars(self).values() if isinstance(field, Parameter)]

    def _shape(self, *sizes: int) -> tuple[int, ...]:
        what = f"the weight of {self.name or type(self).__name__}"
        shape = tuple(check_int(size, f"each size of {what}") for size in sizes)
        check_shape(shape, what)
        return shape

    def _parameter(self, field: str, data: np.ndarray, trainable: bool = True) -> Parameter:
        name = f"{self.name}.{field}" if self.name else field
        return Parameter(data.astype(self._dtype, copy=False), name, trainable)

    def _uniform(
        self, field: str, shape: tuple[int, ...], fan_in: int, rng: np.random.Generator
    ) -> Parameter:
        data = rng.random(shape, self._dtype)
        data -= 0.5
        data *= 2 / max(fan_in, 1) ** 0.5
        return self._parameter(field, data)

    def _named(self, value: Value) -> Value:
        value.name = self.name or value.name
        return value


class Linear(Layer):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        name: str | None = None,
        dtype: Any = "float32",
        rng: Rng = None,
    ) -> None:
        super().__init__(name, dtype)
        shape, rng = self._shape(out_features, in_features), _generator(rng)
        self.weight = self._uniform("weight", shape, in_features, rng)
        self.bias = self._uniform("bias", shape[:1], in_features, rng) if bias else None

    def __call__(self, x: Any) -> Value:
        return self._named(ops.linear(x, self.weight, self.bias))


class LayerNorm(Layer):
    """Normalises the last axis."""

    def __init__(
        self,
        width: int,
        eps: float = 1e-5,
        *,
        bias: bool = True,
        name: str | None = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(name, dtype)
        self.eps = eps
        self.weight = self._parameter("weight", np.ones(self._shape(width), self._dtype))
        self.bias = self._parameter("bias", np.zeros(width, self._dtype)) if bias else None

    def __call__(self, x: Any) -> Value:
        return self._named(ops.layer_norm(x, self.weight, self.bias, self.eps))


class Embedding(Layer):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        name: str | None = None,
        dtype: Any = "float32",
        rng: Rng = None,
    ) -> None:
        super().__init__(name, dtype)
        shape = self._shape(num_embeddings, embedding_dim)
        self.weight = self._parameter("weight", _generator(rng).standard_normal(shape, self._dtype))

    def __call__(self, ids: Any) -> Value:
        return self._named(ops.embedding(ids, self.weight))


class Conv2d(Layer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        name: str | None = None,
        dtype: Any = "float32",
        rng: Rng = None,
    ) -> None:
        super().__init__(name, dtype)
        what, rng = name or "Conv2d", _generator(rng)
        groups = check_count(groups, f"{what}: groups")
        for field, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            if check_count(channels, f"{what}: {field}") % groups:
                raise GraphError(f"{what}: groups={groups} does not divide {field}={channels}")
        size = check_pair(kernel_size, f"{what}: kernel_size")
        shape = self._shape(out_channels, in_channels // groups, *size)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.weight = self._uniform("weight", shape, prod(shape[1:]), rng)
        self.bias = self._uniform("bias", shape[:1], prod(shape[1:]), rng) if bias else None

    def __call__(self, x: Any) -> Value:
        options = self.stride, self.padding, self.dilation, self.groups
        return self._named(ops.conv2d(x, self.weight, self.bias, *options))


class BatchNorm2d(Layer):
    """Follows the graph's mode. The running statistics are Parameters, so that they are saved with
    the weights, but they are never trained, and `parameters` leaves them out."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        name: str | None = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(name, dtype)
        self.eps, self.momentum = eps, momentum
        ones, zeros = np.ones(self._shape(num_features)), np.zeros(num_features)
        self.weight = self._parameter("weight", ones) if affine else None
        self.bias = self._parameter("bias", zeros) if affine else None
        self.running_mean = self.running_var = None
        if track_running_stats:
            self.running_mean = self._parameter("running_mean", zeros, trainable=False)
            self.running_var = self._parameter("running_var", ones, trainable=False)

    def parameters(self) -> list[Parameter]:
        return [p for p in (self.weight, self.bias) if p is not None]

    def __call__(self, x: Any) -> Value:
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        return self._named(
            apply_batch_norm(SpatialBatchNorm, x, vectors, None, self.momentum, self.eps)
        )


class _Pool:
    def parameters(self) -> list[Parameter]:
        return []


@dataclass
class MaxPool2d(_Pool):
    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    _: KW_ONLY  # PyTorch has return_indices in this place
    ceil_mode: bool = False

    def __call__(self, x: Any) -> Value:
        return ops.max_pool2d(x, **vars(self))


@dataclass
class AvgPool2d(_Pool):
    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    def __call__(self, x: Any) -> Value:
        return ops.avg_pool2d(x, **vars(self))


@dataclass
class AdaptiveAvgPool2d(_Pool):
    output_size: Any

    def __call__(self, x: Any) -> Value:
        return ops.adaptive_avg_pool2d(x, self.output_size)
