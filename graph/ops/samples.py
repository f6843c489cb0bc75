"""Random arrays and PyTorch twins that the records of several ops share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np

from graph.core.registry import Sample, Samples
from graph.engines.tensor import Shape

Draw = Callable[[np.random.Generator, Shape], np.ndarray]


def between(low: float, high: float) -> Draw:
    return lambda rng, shape: rng.uniform(low, high, shape)


def either_sign(low: float, high: float) -> Draw:
    return lambda rng, shape: np.asarray(rng.uniform(low, high, shape) * rng.choice([-1, 1], shape))


def fractions(low: float, high: float) -> Draw:
    """Whole numbers plus a fraction in this range: two ranges that are apart never tie."""
    return lambda rng, shape: np.asarray(rng.integers(-3, 3, shape) + rng.uniform(low, high, shape))


def integers(low: int, high: int) -> Draw:
    return lambda rng, shape: rng.integers(low, high + 1, shape)


def booleans(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.asarray(rng.random(shape) < 0.5)


def shuffled_grid(spacing: float, rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Values so far apart that neither rounding nor a finite difference changes their order."""
    return (rng.permutation(prod(shape)).reshape(shape) - prod(shape) / 2) * spacing


NONZERO, POSITIVE = either_sign(0.1, 3), between(0.2, 4)


def unary_samples(draw: Draw = NONZERO, *options: dict[str, Any]) -> Samples:
    def samples(rng: np.random.Generator) -> Iterator[Sample]:
        for shape in ((3, 7), (37,), (), (0, 3)):
            yield Sample(draw(rng, shape))
        for keywords in options:
            yield Sample(draw(rng, (2, 19)), **keywords)

    return samples


def binary_samples(a: Draw = NONZERO, b: Draw = NONZERO, exact: Draw | None = None) -> Samples:
    """`exact` draws integers, for an op that has an integer form."""

    def samples(rng: np.random.Generator) -> Iterator[Sample]:
        for left, right in (((3, 7), (3, 7)), ((2, 19), (19,)), ((4, 1), (2, 1, 3)), ((), (5,))):
            yield Sample(a(rng, left), b(rng, right))
        yield Sample(a(rng, (0, 3)), b(rng, (1, 3)))
        yield Sample(a(rng, (5,)), b(rng, ()).item())
        yield Sample(a(rng, ()).item(), b(rng, (5,)))
        if exact:
            yield Sample(exact(rng, (3, 5)), exact(rng, (5,)))

    return samples


def functional(name: str) -> Callable[..., Any]:
    """The twin that calls `torch.nn.functional.<name>` with the same arguments."""
    return lambda torch, *args, **options: getattr(torch.nn.functional, name)(*args, **options)


def on_tensors(name: str) -> Callable[..., Any]:
    """The twin that calls `torch.<name>`, with each Python number made a tensor first."""

    def twin(torch: Any, *operands: Any) -> Any:
        like = next(x for x in operands if torch.is_tensor(x))
        tensors = [x if torch.is_tensor(x) else like.new_tensor(x) for x in operands]
        return getattr(torch, name)(*tensors)

    return twin
