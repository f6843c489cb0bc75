"""Normalisation layers. Their weights start as ones, and their biases as zeros."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from graph import ops
from graph.core.parameter import Buffer
from graph.core.value import Value
from graph.engines.errors import GraphError
from graph.nn.module import Module
from graph.nn.signatures import also_takes
from graph.ops.arguments import check_bool, check_count
from graph.ops.batch_norm import BatchNorm, SequenceBatchNorm, SpatialBatchNorm, apply_batch_norm


class _Normalisation(Module):
    def _make_weights(self, sizes: Any, weight: bool, bias: bool) -> tuple[int, ...]:
        """Returns their shape. Without a weight there is no bias."""
        shape = self._shape(*(sizes if isinstance(sizes, tuple | list) and sizes else [sizes]))
        self.weight = self._parameter("weight", np.ones(shape)) if weight else None
        self.bias = self._parameter("bias", np.zeros(shape)) if weight and bias else None
        return shape


class LayerNorm(_Normalisation):
    """Normalises the last axis, or the last axes if `width` is a tuple of their sizes. PyTorch's
    name for `width`, which is `normalized_shape`, works too."""

    _shown = ("normalized_shape", "eps", "elementwise_affine", "bias")

    @also_takes("elementwise_affine", "bias", normalized_shape="width")
    def __init__(
        self,
        width: Any,
        eps: float = 1e-5,
        *,
        bias: bool = True,
        name: str | None = None,
        dtype: Any = "float32",
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__(name, dtype)
        self.eps = eps
        self.elementwise_affine = check_bool(elementwise_affine, "LayerNorm: elementwise_affine")
        self.normalized_shape = self._make_weights(width, elementwise_affine, bias)

    def forward(self, x: Any) -> Value:
        shape = self.normalized_shape
        y = ops.layer_norm(x, self.weight, self.bias, self.eps, normalized_shape=shape)
        return self._named(y)


class RMSNorm(_Normalisation):
    _shown = ("normalized_shape", "eps", "elementwise_affine")

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        name: str | None = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(name, dtype)
        self.eps = eps
        self.elementwise_affine = check_bool(elementwise_affine, "RMSNorm: elementwise_affine")
        self.normalized_shape = self._make_weights(normalized_shape, elementwise_affine, False)

    def forward(self, x: Any) -> Value:
        y = ops.rms_norm(x, self.weight, self.eps, normalized_shape=self.normalized_shape)
        return self._named(y)


class GroupNorm(_Normalisation):
    _shown = ("num_groups", "num_channels", "eps", "affine", "bias")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        name: str | None = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(name, dtype)
        what = name or "GroupNorm"
        self.num_groups = check_count(num_groups, f"{what}: num_groups")
        self.num_channels = check_count(num_channels, f"{what}: num_channels")
        if num_channels % num_groups:
            raise GraphError(
                f"{what}: num_groups={num_groups} does not divide num_channels={num_channels}"
            )
        self.eps, self.affine = eps, affine
        self._make_weights(num_channels, affine, bias)

    def forward(self, x: Any) -> Value:
        return self._named(ops.group_norm(x, self.num_groups, self.weight, self.bias, self.eps))


class _BatchNorm(_Normalisation):
    """With `momentum=None` the running statistics are the means over all batches so far. As in
    PyTorch, clearing `track_running_stats` later freezes them, and evaluation still uses them."""

    _op: ClassVar[type[BatchNorm]]
    _shown = ("num_features", "eps", "momentum", "affine", "track_running_stats")

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        name: str | None = None,
        dtype: Any = "float32",
        bias: bool = True,
    ) -> None:
        super().__init__(name, dtype)
        self.eps, self.momentum = eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        (self.num_features,) = shape = self._make_weights([num_features], affine, bias)
        self.running_mean = self.running_var = self.num_batches_tracked = None
        if track_running_stats:
            self.running_mean = self._labelled("running_mean", Buffer(np.zeros(shape, self._dtype)))
            self.running_var = self._labelled("running_var", Buffer(np.ones(shape, self._dtype)))
            self.num_batches_tracked = self._labelled("num_batches_tracked", Buffer(0))
            self.num_batches_tracked.is_counter = True

    def forward(self, x: Any) -> Value:
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        batches = None if self.running_mean is None else self.num_batches_tracked
        options = self.momentum, self.eps, batches, bool(self.track_running_stats)
        return self._named(apply_batch_norm(self._op, x, vectors, None, *options))


class BatchNorm1d(_BatchNorm):
    """On (batch, channels) or (batch, channels, length)."""

    _op = SequenceBatchNorm


class BatchNorm2d(_BatchNorm):
    """On (batch, channels, height, width)."""

    _op = SpatialBatchNorm
