"""The layers and directions of a recurrent network. Time is the first axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graph import ops
from graph.core.value import Value
from graph.loops.recurrence import State, gru, lstm, lstm_cell, sweep


class Weights(NamedTuple):
    """Those of one direction of one layer, by PyTorch's names."""

    weight_ih: Any
    weight_hh: Any
    bias_ih: Any = None
    bias_hh: Any = None
    weight_hr: Any = None

    def inputs(self, x: Value) -> Value:
        """The terms that do not depend on the state, for a cell that only adds its two biases."""
        biases = [it for it in (self.bias_ih, self.bias_hh) if it is not None]
        return ops.linear(x, self.weight_ih, *([ops.add(*biases)] if len(biases) == 2 else biases))


Layer = Callable[[Value, State, Weights, Any, bool], State]
"""From the input, the first state, the weights, a mask or None, and whether time runs backward, it
gives the h after each time and then the last state."""


def lstm_layer(x: Value, start: State, weights: Weights, mask: Any, reverse: bool) -> State:
    if weights.weight_hr is None:
        return lstm(weights.inputs(x), weights.weight_hh, start[0], start[1], mask, reverse)

    def cell(state: State, inputs: Value) -> State:
        h, c = lstm_cell(state, inputs, weights.weight_hh)
        return ops.linear(h, weights.weight_hr), c

    return sweep(cell, weights.inputs(x), start, mask, reverse)


def gru_layer(x: Value, start: State, weights: Weights, mask: Any, reverse: bool) -> State:
    inputs = ops.linear(x, weights.weight_ih, weights.bias_ih)
    return gru(inputs, weights.weight_hh, weights.bias_hh, start[0], mask, reverse)


def elman_layer(activation: Callable[[Value], Value]) -> Layer:
    def layer(x: Value, start: State, weights: Weights, mask: Any, reverse: bool) -> State:
        def cell(state: State, inputs: Value) -> State:
            return (activation(ops.linear(state[0], weights.weight_hh) + inputs),)

        return sweep(cell, weights.inputs(x), start, mask, reverse)

    return layer


def stacked(
    layer: Layer,
    x: Value,
    starts: Sequence[Value],
    weights: Sequence[Sequence[Weights]],
    dropout: float,
    mask: Any = None,
) -> tuple[Value, State]:
    """The last layer's output, and the last state. `weights` is by layer and then by direction, and
    each part of a state has those two as its first axis."""
    finals: list[list[Value]] = []
    for depth, directions in enumerate(weights):
        if depth and dropout:
            x = ops.dropout(x, dropout)
        outputs = []
        for direction, own in enumerate(directions):
            start = tuple([part[len(finals)] for part in starts])
            hs, *final = layer(x, start, own, mask, direction == 1)
            finals.append(final)
            outputs.append(hs)
        x = ops.concatenate(outputs, -1) if len(outputs) > 1 else outputs[0]
    return x, tuple([ops.stack(parts) for parts in zip(*finals)])
