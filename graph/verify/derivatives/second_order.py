"""The part of gradcheck that checks `ops.grad`: against backward, and differentiated again.

Take the gradient that `ops.grad` gives from some seeds, and its component along a random direction.
Differentiated for the variables, that is how backward's result changes along the direction. For the
seeds, it is how the outputs change. So two passes give every element to compare.
"""

from __future__ import annotations

from functools import reduce
from operator import add

import numpy as np

from graph.builder import Builder
from graph.core.leaves import Input
from graph.ops.grad import grad
from graph.verify.derivatives.function import STEP, Function, difference
from graph.verify.diff import Diff, compare
from graph.verify.run_sample import Arrays, upstream
from graph.verify.tolerances import Tolerance


def _seed_name(output: int) -> str:
    return f"the seed of output {output}"


def _direction(x: np.ndarray, *seed: int) -> np.ndarray:
    """Random, and rounded so that a step along it is one that `x` can take."""
    drawn, x = upstream(x.shape, *seed), np.where(np.isfinite(x), x, 0)
    return np.asarray(((x + STEP * drawn) - (x - STEP * drawn)) / (2 * STEP))


class SecondDerivatives:
    """It raises `NoVjpError` for a function with a custom node that has no second derivative."""

    def __init__(
        self, builder: Builder, function: Function, weights: dict[int, np.ndarray], seed: int
    ) -> None:
        self._point, self._weights = function.variables(), weights
        self._directions = {
            name: _direction(x, seed, 1, i) for i, (name, x) in enumerate(self._point.items())
        }
        leaves = list(function.leaves().values())
        parts = [
            grad(function.outputs[i], leaves, Input(_seed_name(i), "float64", requires_grad=True))
            for i in weights
        ]
        first_order = [reduce(add, terms) for terms in zip(*parts)]
        along = reduce(add, [(g * v).sum() for g, v in zip(first_order, self._directions.values())])
        inputs = function.inputs | {_seed_name(i): weight for i, weight in weights.items()}
        # The function's own outputs keep every random node in the graph, and so keep its masks.
        values = [along, *first_order, *function.outputs]
        nested = Function(builder, values, inputs, function.training)
        outputs, self._second = nested.forward_and_backward()
        self._first = dict(zip(self._point, outputs[1:]))

    def against_backward(self, grads: Arrays, limit: Tolerance) -> dict[str, Diff]:
        return {
            name: compare(got, grads[name], limit, equal_nan=False)
            for name, got in self._first.items()
        }

    def against_differences(self, smooth: Function, limit: Tolerance) -> dict[str, Diff]:
        high, low = self._moved(smooth, STEP), self._moved(smooth, -STEP)
        numeric = {name: difference(high[name], low[name]) / (2 * STEP) for name in self._second}
        return {
            name: compare(got, numeric[name], limit, equal_nan=False)
            for name, got in self._second.items()
        }

    def _moved(self, function: Function, step: float) -> Arrays:
        with function.at({k: x + step * self._directions[k] for k, x in self._point.items()}):
            outputs, grads = function(), function.backward(self._weights)
        return grads | {_seed_name(i): outputs[i] for i in self._weights}
