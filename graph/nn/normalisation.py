"""Normalisation layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from graph import ops
from graph.core.parameter import Buffer
from graph.core.value import Value
from graph.nn.module import Module
from graph.ops.batch_norm import SpatialBatchNorm, apply_batch_norm


class LayerNorm(Module):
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

    def forward(self, x: Any) -> Value:
        return self._named(ops.layer_norm(x, self.weight, self.bias, self.eps))


class BatchNorm2d(Module):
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
            self.running_mean = self._labelled("running_mean", Buffer(zeros.astype(self._dtype)))
            self.running_var = self._labelled("running_var", Buffer(ones.astype(self._dtype)))

    def forward(self, x: Any) -> Value:
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        return self._named(
            apply_batch_norm(SpatialBatchNorm, x, vectors, None, self.momentum, self.eps)
        )
