"""The function that gradcheck differentiates, and the step of its central differences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from graph.builder import Builder
from graph.core.value import Value
from graph.executor import Graph
from graph.verify.diff import BITWISE, compare
from graph.verify.report import Result
from graph.verify.run_sample import Arrays, as_tuple, gradients, is_float, parameter_names

STEP = 1e-6


def difference(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """`high - low`, but zero where both are the same infinity, as a masked logit is."""
    with np.errstate(invalid="ignore"):
        return np.where(high == low, 0, high - low)


class Function:
    """A graph and the point at which it is checked. Every pass draws the same dropout masks."""

    def __init__(
        self, builder: Builder, outputs: Sequence[Value], inputs: Arrays, training: bool
    ) -> None:
        self.graph = builder.build(*outputs)
        self.graph.training = training
        self._rng = self.graph.rng.read()
        self.outputs, self.training = outputs, training
        self.inputs = {name: inputs[name] for name in self.graph.feeds.names}
        self.parameters = dict(zip(parameter_names(self.graph), self.graph.parameters()))

    def __call__(self, g: Graph | None = None) -> tuple[np.ndarray, ...]:
        g = g or self.graph
        if g.schedule.streams:
            g.rng.write(self._rng)
        return as_tuple(g.forward(**self.inputs))

    def run_twice(self, result: Result, place: str) -> tuple[np.ndarray, ...]:
        """The outputs. `result` fails unless a second run gives the same bits."""
        outputs = self()
        for first, second in zip(outputs, self()):
            result.add(compare(second, first, BITWISE).at(f"{place}, run twice"))
        return outputs

    def evaluate(self, values: Sequence[Value]) -> tuple[np.ndarray, ...]:
        return self(self.graph.select(*values))

    def variables(self) -> Arrays:
        floats = {name: x for name, x in self.inputs.items() if is_float(x)}
        return floats | {name: p.state.read() for name, p in self.parameters.items()}

    def leaves(self) -> dict[str, Value]:
        """The value of each of its `variables`."""
        inputs = {leaf.name: leaf for leaf in self.graph.schedule.inputs.values()}
        return {name: (inputs | self.parameters)[name] for name in self.variables()}

    def expects_a_gradient(self) -> bool:
        """False for a comparison, and for a node that turns floats into integers. True for anything
        else, even with no float input, so that samples which check no gradient are reported."""
        if not any(output.op and output.op.differentiable for output in self.outputs):
            return False
        return not self.variables() or any(map(is_float, self()))

    @contextmanager
    def at(self, points: Arrays) -> Iterator[None]:
        """Moves some of its variables for a while."""
        inputs = self.inputs
        before = {name: p.state.read() for name, p in self.parameters.items() if name in points}
        try:
            self.inputs = {name: points.get(name, x) for name, x in inputs.items()}
            for name in before:
                self.parameters[name].data = points[name]
            yield
        finally:
            self.inputs = inputs
            for name, point in before.items():
                self.parameters[name].data = point

    def moved(self, name: str, point: np.ndarray) -> tuple[np.ndarray, ...]:
        with self.at({name: point}):
            return self()

    def forward_and_backward(self) -> tuple[tuple[np.ndarray, ...], Arrays]:
        """The outputs, and the gradient of the first, which is a scalar."""
        outputs = self()
        return outputs, gradients(self.graph, outputs[0], np.ones(()))

    def backward(self, weights: dict[int, np.ndarray]) -> Arrays:
        """The gradient of the weighted sum of the outputs."""
        total: Arrays = {}
        for index, weight in weights.items():
            g = self.graph.select(self.outputs[index], *self.outputs)
            for name, grad in gradients(g, self(g)[0], weight).items():
                total[name] = total.get(name, 0.0) + grad.astype(np.float64)
        return total
