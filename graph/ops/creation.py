"""Values that are made from a shape or from indices: fills, triangles and one-hot rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply, as_value
from graph.core.op import Op, result_type
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import BOOL, INT64, is_float
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import as_element, as_sizes, check_dtype, check_int
from graph.ops.common import broadcast_shapes, sum_to, unbroadcast
from graph.ops.samples import booleans, integers
from graph.ops.selection import where
from graph.ops.slicing import arange

__all__ = [
    "full",
    "full_like",
    "one_hot",
    "ones",
    "ones_like",
    "tril",
    "triu",
    "zeros",
    "zeros_like",
]

_NO_ARRAY = "It takes no array."


class Full(Op):
    """The operands are what fills the result, and then its sizes."""

    numbers = True
    narrow = True

    def __init__(self, name: str, dtype: Any, differentiable: bool = False) -> None:
        self.name, self.differentiable = name, differentiable
        self.dtype = None if dtype is None else check_dtype(dtype, name)

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def default(self, operands: Sequence[Any]) -> Spec:
        """The result's shape, and its dtype if none was asked for."""
        shape: Shape = tuple([check_int(size, "a size of the shape") for size in operands[1:]])
        return Spec(shape, result_type(operands[0]))

    def infer(self, *operands: Any) -> Spec:
        fill, (shape, dtype) = operands[0], self.default(operands)
        if isinstance(fill, Tensor) and broadcast_shapes(fill.shape, shape) != shape:
            raise GraphError(f"a fill_value of shape {fill.shape} does not broadcast to {shape}")
        return Spec(shape, dtype if self.dtype is None else self.dtype)

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        fill = operands[0]
        if not isinstance(fill, Tensor):
            fill = as_element(fill, ctx.spec.dtype, "fill_value")
        return ctx.copy(ctx.output(), fill)

    def backward(self, ctx: Context, grad: Tensor) -> list[Tensor | None]:
        flows = ctx.needs[0] and is_float(grad.dtype)
        found = unbroadcast(ctx, grad, ctx.inputs[0].shape) if flows else None
        return [found, *[None] * (len(ctx.inputs) - 1)]

    def vjp(self, ctx: Context, grad: Operand, *operands: Any) -> tuple[Value]:
        return (sum_to(grad, grad.shape, operands[0].shape),)


class FullLike(Full):
    """The operands are what fills the result, and the value that it is like."""

    tensors = (1,)

    def default(self, operands: Sequence[Any]) -> Spec:
        return operands[1].spec


def _torch_dtype(torch: Any, dtype: str | None) -> Any:
    return dtype and getattr(torch, dtype)


def _full_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample((3, 7), 0.1, "float64")
    yield Sample(5, -(2**60) - 1)
    yield Sample((), 0.5, dtype="bool")
    yield Sample((0, 3), 2.5, "int64")
    yield Sample((3, 5), rng.normal(size=(3, 1)))
    yield Sample((2, 19), rng.normal(size=()))


def _torch_full(torch: Any, shape: Any, fill_value: Any, dtype: str | None = None) -> Any:
    if torch.is_tensor(fill_value):
        return fill_value.expand(shape)
    return torch.full(as_sizes(shape, "shape"), fill_value, dtype=_torch_dtype(torch, dtype))


@register(
    _full_samples,
    _torch_full,
    tolerance="accumulating",
    mixes_rows="The shape of the result is an argument.",
)
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Value:
    """`fill_value` everywhere. It may be a value that broadcasts, and sizes may be symbolic. By
    default a Python float gives float32."""
    op = Full("full", dtype, isinstance(fill_value, Value))
    return apply(op, fill_value, *as_sizes(shape, "full: shape"))


def _shape_samples(rng: np.random.Generator) -> Iterator[Sample]:
    """There is no float sample. The harnesses run a sample in float32 and in float64 by casting its
    arrays, and here they have none to cast."""
    yield Sample((3, 7), "bool")
    yield Sample(5, dtype="int64")
    yield Sample((0, 3), "int64")


@register(
    _shape_samples,
    lambda torch, shape, dtype: torch.zeros(shape, dtype=_torch_dtype(torch, dtype)),
    mixes_rows=_NO_ARRAY,
)
def zeros(shape: Any, dtype: Any = None) -> Value:
    """By default float32."""
    return apply(Full("zeros", dtype), 0.0, *as_sizes(shape, "zeros: shape"))


@register(
    _shape_samples,
    lambda torch, shape, dtype: torch.ones(shape, dtype=_torch_dtype(torch, dtype)),
    mixes_rows=_NO_ARRAY,
)
def ones(shape: Any, dtype: Any = None) -> Value:
    """By default float32."""
    return apply(Full("ones", dtype), 1.0, *as_sizes(shape, "ones: shape"))


def _like_samples(rng: np.random.Generator, *fill: float) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 7)), *fill)
    yield Sample(integers(-9, 9)(rng, (5,)), *fill)
    yield Sample(booleans(rng, (0, 3)), *fill, dtype="float64")


def _torch_like(name: str) -> Any:
    def twin(torch: Any, *args: Any, dtype: str | None = None) -> Any:
        return getattr(torch, name)(*args, dtype=_torch_dtype(torch, dtype))

    return twin


@register(lambda rng: _like_samples(rng, -2.5), _torch_like("full_like"))
def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Value:
    """`full`, with the shape of `x`, and by default with its dtype."""
    return apply(FullLike("full_like", dtype, isinstance(fill_value, Value)), fill_value, x)


@register(_like_samples, _torch_like("zeros_like"))
def zeros_like(x: Any, dtype: Any = None) -> Value:
    return apply(FullLike("zeros_like", dtype), 0, x)


@register(_like_samples, _torch_like("ones_like"))
def ones_like(x: Any, dtype: Any = None) -> Value:
    return apply(FullLike("ones_like", dtype), 1, x)


class Triangle(Composite):
    """The mask of `tril` or `triu`. The operands are the matrices and the diagonal's offset."""

    numbers, tensors = True, (0,)
    differentiable = False

    def __init__(self, name: str) -> None:
        self.name = name

    def infer(self, x: Tensor, k: Any) -> Spec:
        check_int(k, "k")
        if x.ndim < 2:
            raise GraphError(f"it takes matrices in the last two axes, not shape {x.shape}")
        return Spec(x.shape[-2:], BOOL)

    def define(self, ctx: Context, x: Operand, k: int) -> Value:
        rows, columns = x.shape[-2:]
        k = min(max(k, -rows), columns)  # so that the sums below cannot overflow
        diagonal = arange(k, k + rows)[:, None]
        return arange(columns) <= diagonal if self.name == "tril" else arange(columns) >= diagonal


def _triangle_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(2, 3, 5)))
    yield Sample(rng.normal(size=(5, 3)), -2)
    yield Sample(booleans(rng, (3, 5)), 1)
    yield Sample(rng.normal(size=(0, 3)), 1)


@register(_triangle_samples, lambda torch, x, k=0: x.tril(k))
def tril(x: Any, k: Any = 0) -> Value:
    """Zeroes what lies above diagonal `k` of the last two axes. `k` may be symbolic."""
    x = as_value(x, "tril")
    return where(apply(Triangle("tril"), x, k), x, False)


@register(_triangle_samples, lambda torch, x, k=0: x.triu(k))
def triu(x: Any, k: Any = 0) -> Value:
    """Zeroes what lies below diagonal `k` of the last two axes. `k` may be symbolic."""
    x = as_value(x, "triu")
    return where(apply(Triangle("triu"), x, k), x, False)


class OneHot(Op):
    name = "one_hot"
    numbers, tensors = True, (0,)
    differentiable = False

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype

    def infer(self, indices: Tensor, classes: Any) -> Spec:
        if indices.dtype != INT64:
            raise GraphError(f"the indices must be integers, not {indices.dtype}")
        if check_int(classes, "num_classes") < 0:
            raise GraphError(
                f"num_classes must be given, and cannot be {classes}: a shape cannot depend on data"
            )
        return Spec((*indices.shape, int(classes)), self.dtype)

    def forward(self, ctx: Context, indices: Tensor, classes: int) -> Tensor:
        dtype = INT64 if self.dtype == BOOL else self.dtype
        out, column = ctx.full((indices.size, int(classes), 1), dtype, 0), (indices.size, 1, 1)
        ins = ctx.reshape(indices, column), ctx.full((), dtype, 1).broadcast(column)
        ctx.launch("scatter", (out,), ins, (False,))
        return ctx.cast(ctx.reshape(out, ctx.spec.shape), self.dtype)


def _one_hot_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.integers(0, 7, (3, 5)), 7)
    yield Sample(rng.integers(0, 3, 19), 3, "float64")
    yield Sample(rng.integers(0, 5, ()), 5, dtype="bool")
    yield Sample(np.zeros((0, 3), int), 2)


def _torch_one_hot(torch: Any, indices: Any, num_classes: int, dtype: str = "int64") -> Any:
    return torch.nn.functional.one_hot(indices, num_classes).to(getattr(torch, dtype))


@register(_one_hot_samples, _torch_one_hot)
def one_hot(indices: Any, num_classes: Any, dtype: Any = "int64") -> Value:
    """Adds a last axis, with 1 at each index and 0 elsewhere. `num_classes` may be symbolic."""
    return apply(OneHot(check_dtype(dtype, "one_hot")), indices, num_classes)
