"""Batch norm. Its last step is a map, so a compiled step fuses it with the ops that follow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand, full
from graph.core.leaves import apply
from graph.core.op import float_type
from graph.core.parameter import Parameter
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import widened
from graph.engines.errors import GraphError
from graph.engines.program import Program
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_nonnegative
from graph.ops.power import rsqrt
from graph.ops.reduction import var
from graph.ops.running_statistics import UpdateStatistics

__all__ = ["batch_norm"]

_OPERANDS = ("running_mean", "running_var", "weight", "bias")
_NOT_TRAINABLE = "running statistics get no gradient: make them with requires_grad=False"


@cache
def _normalise(dtype: np.dtype, with_bias: bool) -> Program:
    """(x - mean) * scale + bias"""
    if with_bias:
        steps = ("subtract", (0, 1)), ("multiply", (4, 2)), ("add", (5, 3))
        return Program(dtype, 4, (), steps, (6,))
    return Program(dtype, 3, (), (("subtract", (0, 1)), ("multiply", (3, 2))), (4,))


def _by_channel(ctx: Context, x: Tensor) -> Tensor:
    return ctx.reshape(ctx.contiguous(x), (*x.shape[:2], prod(x.shape[2:])))


def _along_channels(ctx: Context, vector: Tensor) -> Tensor:
    """Reshapes a (channels,) vector so that it broadcasts against x."""
    return ctx.reshape(vector, (*vector.shape, *[1] * (len(ctx.spec.shape) - 2)))


def _count(shape: Shape) -> int:
    """The elements of one channel."""
    return shape[0] * prod(shape[2:])


class BatchNorm(Composite):
    name = "batch_norm"
    # The running statistics are updated in place, so they must not be cast to a copy.
    floats = (0, 3, 4)
    kernels = ("batch_stats", "batch_norm_grad")
    mutable = (1, 2, 5)
    narrow = True
    tracks = True
    """Whether training moves the running statistics. Evaluation reads them either way."""

    def __init__(
        self, training: bool | None, momentum: float | None, eps: float, updatable: bool
    ) -> None:
        self.training, self.updatable = training, updatable
        self.momentum = (
            None
            if momentum is None
            else check_nonnegative(momentum, "batch_norm: momentum", most=1)
        )
        self.eps = check_nonnegative(eps, "batch_norm: eps")

    def _trains(self, ctx: Context) -> bool:
        return ctx.training if self.training is None else self.training

    def stored_type(self, operands: Sequence[Any]) -> np.dtype:
        return float_type(*[operands[position] for position in self.floats])

    def infer(self, x: Tensor, *vectors: Tensor | None) -> Any:
        if x.ndim < 2:
            raise GraphError(f"x must be (batch, channels, ...), not shape {x.shape}")
        for what, given in zip(_OPERANDS, vectors):
            if given is not None and given.shape != x.shape[1:2]:
                raise GraphError(
                    f"x has shape {x.shape}, so {what} must have shape {x.shape[1:2]}, "
                    f"not {given.shape}"
                )
        return Spec(x.shape, self.stored_type((x, *vectors)))

    def _check_mode(self, ctx: Context, shape: Shape, has_running: bool) -> None:
        if ctx.needs[1] or ctx.needs[2] or ctx.needs[5]:
            raise GraphError(_NOT_TRAINABLE)
        if self._trains(ctx) and _count(shape) == 1:
            raise GraphError(
                f"training needs more than one value a channel, and x has shape {shape}: "
                "use a larger batch, or set g.training = False"
            )
        if self._trains(ctx) and has_running and not self.updatable:
            raise GraphError(
                "training updates running_mean and running_var, so each must be a "
                "Parameter(..., requires_grad=False), or both None"
            )

    def define(self, ctx: Context, x: Operand, *vectors: Any) -> list[Value]:
        *running, weight, bias, batches = vectors
        self._check_mode(ctx, x.shape, running[0] is not None)
        count, axes, updates = _count(x.shape), (0, *range(2, x.ndim)), []
        if not self._trains(ctx):
            mean, variance = (statistic.astype(x.dtype) for statistic in running)
        elif count == 0:
            mean = variance = full(x.shape[1:2], x.dtype, 1)
        else:
            mean, variance = x.mean(axes), var(x, axes)
            if running[0] is not None and self.tracks:
                update = UpdateStatistics(self.momentum, count)
                updates = [apply(update, mean, variance, *running, batches, optional=(4,))]
        scale = rsqrt(variance + self.eps)
        scale = scale if weight is None else scale * weight
        column = (x.shape[1], *[1] * (x.ndim - 2))
        y = (x - mean.reshape(column)) * scale.reshape(column)
        y = y if bias is None else y + bias.reshape(column)
        return [*(y, mean, variance)[: self.outputs], *updates]

    def forward(self, ctx: Context, x: Tensor, *vectors: Any) -> Any:
        *running, weight, bias, batches = vectors
        self._check_mode(ctx, x.shape, running[0] is not None)
        dtype = widened(x.dtype)

        def vector() -> Tensor:
            return ctx.empty(x.shape[1:2], dtype)

        mean, variance = vector(), vector()
        if self._trains(ctx):
            x = ctx.contiguous(x)
            self._measure(ctx, x, (mean, variance), (*running, batches))
        else:  # They are copied, since a training step may move them before this pass's backward.
            ctx.copy(mean, running[0])
            ctx.copy(variance, running[1])
        rstd = ctx.map("rsqrt", vector(), ctx.map("add", vector(), variance, self.eps))
        scale = rstd if weight is None else ctx.map("multiply", vector(), rstd, weight)
        terms = [_along_channels(ctx, t) for t in (mean, scale, bias) if t is not None]
        y = ctx.output()
        ctx.launch("map", (y,), (x, *terms), (_normalise(dtype, bias is not None),))
        frozen = not (self._trains(ctx) or ctx.needs[3] or ctx.needs[4])
        ctx.save(scale, *(() if frozen else (x, mean, rstd)))
        return y if self.outputs == 1 else (y, mean, variance)  # a subclass may ask for all three

    def _measure(self, ctx: Context, x: Tensor, stats: tuple[Tensor, Tensor], running: Any) -> None:
        if (count := _count(x.shape)) == 0:
            for statistic in stats:
                ctx.copy(statistic, 1)
            return
        ctx.launch("batch_stats", stats, (_by_channel(ctx, x),), ())
        if running[0] is not None and self.tracks:
            UpdateStatistics(self.momentum, count).forward(ctx, *stats, *running)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        scale, *saved = ctx.saved
        dx = ctx.empty(*ctx.inputs[0]) if ctx.needs[0] else None
        dweight, dbias = [ctx.empty(*scale.spec) if needed else None for needed in ctx.needs[3:5]]
        if saved:
            x, mean, rstd = saved
            through_stats = _by_channel(ctx, dx) if dx is not None and self._trains(ctx) else None
            ins = _by_channel(ctx, grad), _by_channel(ctx, x), mean, rstd, scale
            ctx.launch("batch_norm_grad", (through_stats, dweight, dbias), ins, ())
        if dx is not None and not self._trains(ctx):
            ctx.map("multiply", dx, grad, _along_channels(ctx, scale))
        return dx, None, None, dweight, dbias, None


class SpatialBatchNorm(BatchNorm):
    """The op of `nn.BatchNorm2d`. It refuses an image with no batch axis, whose rows would be
    taken for channels."""

    def infer(self, x: Tensor, *vectors: Tensor | None) -> Spec:
        if x.ndim != 4:
            raise GraphError(f"x must be (batch, channels, height, width), not shape {x.shape}")
        return super().infer(x, *vectors)


class SequenceBatchNorm(BatchNorm):
    """The op of `nn.BatchNorm1d`."""

    def infer(self, x: Tensor, *vectors: Tensor | None) -> Spec:
        if x.ndim not in (2, 3):
            raise GraphError(
                f"x must be (batch, channels) or (batch, channels, length), not shape {x.shape}"
            )
        return super().infer(x, *vectors)


def _check_counter(batches: Any, momentum: float | None, has_running: bool) -> None:
    if batches is None:
        if momentum is None and has_running:
            raise GraphError("batch_norm: momentum must be a number, or give num_batches_tracked")
    elif (
        not (has_running and isinstance(batches, Parameter))
        or batches.shape
        or batches.requires_grad
    ):
        raise GraphError(
            "batch_norm: num_batches_tracked goes with running statistics, and must be a "
            "Parameter(0, requires_grad=False)"
        )


def apply_batch_norm(
    kind: type[BatchNorm],
    x: Any,
    vectors: tuple[Any, ...],
    training: bool | None,
    momentum: float | None,
    eps: float,
    num_batches_tracked: Any = None,
    tracks: bool = True,
) -> Value:
    running = [given for given in vectors[:2] if given is not None]
    training = None if training is None else bool(training)
    if len(running) == 1 or (not running and training is False):
        raise GraphError("batch_norm: give both running statistics or, in training, neither")
    if any(getattr(given, "requires_grad", False) for given in running):
        raise GraphError(f"batch_norm: {_NOT_TRAINABLE}")
    if running and running[0] is running[1]:
        raise GraphError("batch_norm: running_mean and running_var are the same object")
    _check_counter(num_batches_tracked, momentum, bool(running))
    updatable = all(isinstance(given, Parameter) for given in running)
    op = kind(training if running else True, momentum, eps, updatable)
    op.tracks = tracks
    return apply(op, x, *vectors, num_batches_tracked, optional=(1, 2, 3, 4, 5))


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    def normal(*shape: int) -> np.ndarray:
        return rng.normal(size=shape)

    # These are tuples, because a harness would ask for the gradient of an array.
    running = (0.5, -1.0, 0.25), (1.5, 0.25, 2.0)
    yield Sample(normal(2, 3, 4, 5), None, None, normal(3), normal(3), training=True)
    yield Sample(normal(9, 4), None, None, normal(4), training=True, eps=0.1)
    yield Sample(normal(2, 2, 37), None, None, training=True)
    yield Sample(normal(0, 2, 3, 3), None, None, normal(2), normal(2), training=True)
    yield Sample(normal(2, 3, 3, 5), *running, normal(3), normal(3), training=False)
    yield Sample(normal(1, 3), *running, training=False)


def _twin(torch: Any, x: Any, mean: Any, variance: Any, *args: Any, **options: Any) -> Any:
    running = [None if given is None else x.new_tensor(given) for given in (mean, variance)]
    return torch.nn.functional.batch_norm(x, *running, *args, **options)


@register(_samples, _twin, tolerance="accumulating")
def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool | None = None,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    num_batches_tracked: Any = None,
) -> Value:
    """(x - mean) / sqrt(variance + eps) * weight + bias, by channel, for (batch, channels, ...).

    In training it uses the batch's statistics, and moves the running ones towards them by
    `momentum`, once, if the pass succeeds. In evaluation it uses the running ones. `training=None`
    follows the graph's mode or, with no running statistics, always trains.

    Each training pass adds 1 to the parameter `num_batches_tracked`. With that, `momentum` may be
    None, which makes the running statistics the plain means of all batches so far.
    """
    vectors = running_mean, running_var, weight, bias
    return apply_batch_norm(BatchNorm, x, vectors, training, momentum, eps, num_batches_tracked)
