"""LSTMs, GRUs and Elman networks, whole or one cell at a time."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.loops.layers import Layer, Weights, elman_layer, gru_layer, lstm_layer, stacked
from graph.torch.errors import ValueDependent
from graph.torch.ir.program import tensors_in
from graph.torch.ir.schemas import aten
from graph.torch.lower.table import rule
from graph.torch.trace.modes import OP_HANDLERS, handles
from graph.torch.trace.recording import Recorder
from graph.torch.trace.stand_ins import check_shape, results_from, stand_in


def _by_layer(params: list[Any], has_biases: bool, layers: int, directions: int) -> list[Any]:
    """PyTorch lists the weights of each direction of each layer in turn."""
    names = [it for it in Weights._fields if has_biases or not it.startswith("bias")]
    count = len(params) // (layers * directions)
    flat = [
        Weights(**dict(zip(names, params[i : i + count]))) for i in range(0, len(params), count)
    ]
    return [flat[i : i + directions] for i in range(0, len(flat), directions)]


def _network(
    layer: Layer,
    x: Operand,
    hx: Operand | list[Operand],
    params: list[Operand],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    weights = _by_layer(params, has_biases, num_layers, 1 + bidirectional)
    starts = hx if isinstance(hx, list) else [hx]
    inputs = ops.swapaxes(x, 0, 1) if batch_first else x
    output, last = stacked(layer, inputs, starts, weights, dropout if train else 0)
    return [ops.swapaxes(output, 0, 1) if batch_first else output, *last]


def _network_shapes(
    gates: int,
    x: torch.Tensor,
    hx: Any,
    params: list[torch.Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    """PyTorch's own shape rule runs a cell for each time, and so fixes the length."""
    state, directions = tensors_in(hx), 1 + bidirectional
    if x.ndim != 3:
        raise RuntimeError(f"input must have 3 dimensions, got {x.ndim}")
    if len(state) != 1 + (gates == 4):
        raise RuntimeError("lstm expects two hidden states")
    time, batch, features = (x.transpose(0, 1) if batch_first else x).shape
    if time == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    width, hidden = state[0].shape[-1], state[-1].shape[-1]
    count = 2 + 2 * has_biases + bool(width != hidden)
    if len(params) != count * num_layers * directions:
        raise RuntimeError("got an incorrect number of RNN parameters")
    for t in state:
        check_shape("hidden", t, num_layers * directions, batch, t.shape[-1])
    for layer in _by_layer(params, has_biases, num_layers, directions):
        for weights in layer:
            rows = gates * hidden
            shapes = (rows, features), (rows, width), (rows,), (rows,), (width, hidden)
            for name, t, shape in zip(Weights._fields, weights, shapes):
                check_shape(name, t, *shape)
        features = directions * width
    last_shapes = [t.shape for t in state]
    output, *last = results_from([x, state, params], (time, batch, features), *last_shapes)
    # Eager's output has time outermost in memory, which decides what `view` accepts.
    return output.transpose_(0, 1) if batch_first else output, *last


def _cell(
    layer: Layer,
    x: Operand,
    hx: Operand | list[Operand],
    w_ih: Operand,
    w_hh: Operand,
    b_ih: Operand | None,
    b_hh: Operand | None,
) -> list[Value]:
    start = (*hx,) if isinstance(hx, list) else (hx,)
    return [*layer(x[None], start, Weights(w_ih, w_hh, b_ih, b_hh), None, False)[1:]]


for _op, _layer, _gates in [
    (aten.lstm, lstm_layer, 4),
    (aten.gru, gru_layer, 3),
    (aten.rnn_tanh, elman_layer(ops.tanh), 1),
    (aten.rnn_relu, elman_layer(ops.relu), 1),
]:
    rule(_op.input)(partial(_network, _layer))
    stand_in(_op.input)(partial(_network_shapes, _gates))
rule(aten.lstm_cell)(partial(_cell, lstm_layer))
rule(aten.gru_cell)(partial(_cell, gru_layer))


@handles(OP_HANDLERS, aten._pack_padded_sequence, aten._pad_packed_sequence)
@handles(OP_HANDLERS, aten.lstm.data, aten.gru.data, aten.rnn_tanh.data, aten.rnn_relu.data)
def _refuse_packed(recorder: Recorder, op: Any, args: dict[str, Any]) -> None:
    raise recorder.refuse(
        f"{op} works on a packed sequence, whose shape depends on what its lengths hold. Pass the "
        "padded batch and pick each row's output at its length, or use torch.compile(model, "
        'backend="pinarena"), which leaves such lines to PyTorch',
        ValueDependent,
    )
