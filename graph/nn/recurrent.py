"""LSTM and GRU: layers and directions of recurrences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graph import ops
from graph.core.leaves import apply
from graph.core.value import Value
from graph.engines.errors import GraphError
from graph.loops.layers import Layer, Weights, gru_layer, lstm_layer, stacked
from graph.loops.recurrence import State
from graph.nn.initialisation import Rng, generator
from graph.nn.module import Module
from graph.nn.sequences import InitialState, LengthMask, TimeFirst
from graph.ops.arguments import check_bool, check_count, check_nonnegative


class _Recurrent(Module):
    """Inside, time is the first axis."""

    _gates: int
    _shown: tuple[str, ...] = (
        "input_size",
        "hidden_size",
        "num_layers",
        "bias",
        "batch_first",
        "dropout",
        "bidirectional",
    )

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        name: str | None = None,
        dtype: Any = "float32",
        rng: Rng = None,
    ) -> None:
        super().__init__(name, dtype)
        kind = type(self).__name__
        self.input_size = check_count(input_size, f"{kind}: input_size")
        self.hidden_size = check_count(hidden_size, f"{kind}: hidden_size")
        self.num_layers = check_count(num_layers, f"{kind}: num_layers")
        self.bias = check_bool(bias, f"{kind}: bias")
        self.batch_first = check_bool(batch_first, f"{kind}: batch_first")
        self.dropout = check_nonnegative(dropout, f"{kind}: dropout", most=1)
        self.bidirectional = check_bool(bidirectional, f"{kind}: bidirectional")
        self.proj_size = check_count(proj_size, f"{kind}: proj_size", least=0)
        if self.proj_size >= self.hidden_size:
            raise GraphError(f"{kind}: proj_size must be below hidden_size, not {proj_size}")
        if self.dropout and self.num_layers == 1:
            raise GraphError(f"{kind}: dropout acts between layers, and there is only one")
        rows, width, rng = self._gates * hidden_size, proj_size or hidden_size, generator(rng)
        for layer in range(num_layers):
            inputs = width * (1 + self.bidirectional) if layer else input_size
            shapes: dict[str, tuple[int, ...]] = {
                "weight_ih": (rows, inputs),
                "weight_hh": (rows, width),
            }
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if bias else {}
            shapes |= {"weight_hr": (width, hidden_size)} if proj_size else {}
            for suffix in self._suffixes(layer):
                for field, shape in shapes.items():
                    weight = self._uniform(field + suffix, self._shape(*shape), hidden_size, rng)
                    setattr(self, field + suffix, weight)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _weights(self, suffix: str) -> Weights:
        return Weights(*[getattr(self, name + suffix, None) for name in Weights._fields])

    def _run(
        self, layer: Layer, x: Any, initial: dict[str, tuple[Any, int]], lengths: Any
    ) -> tuple[Value, State]:
        """`initial` has each part of the state, or None, and its width."""
        x = apply(TimeFirst(self.input_size, self.batch_first), x)
        count = self.num_layers * (1 + self.bidirectional)
        starts = [
            apply(InitialState(name, count, width), given, x, optional=(0,))
            for name, (given, width) in initial.items()
        ]
        mask = None
        if lengths is not None:
            mask = apply(LengthMask(), lengths, x)
            x = ops.where(mask, x, 0)  # padding may hold anything, even NaN
        weights = [[*map(self._weights, self._suffixes(i))] for i in range(self.num_layers)]
        x, last = stacked(layer, x, starts, weights, self.dropout, mask)
        if mask is not None:
            x = ops.where(mask, x, 0)
        return ops.swapaxes(x, 0, -2) if self.batch_first else x, last


class LSTM(_Recurrent):
    """PyTorch's LSTM, with `lengths` in place of packed sequences. What the padding holds has no
    effect. The native engine's kernel saves the gates of every time step, even under a budget."""

    _gates = 4
    _shown = (*_Recurrent._shown, "proj_size")

    def forward(
        self, x: Any, hx: Sequence[Any] | None = None, lengths: Any = None
    ) -> tuple[Value, State]:
        """Returns `output, (h_n, c_n)`. With `lengths`, each sequence ends at its own: its outputs
        are zero from there on, and its last state is the one at its end."""
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise GraphError(f"LSTM: the state is a pair (h_0, c_0), not {hx!r}")
        h, c = hx or (None, None)
        width = self.proj_size or self.hidden_size
        return self._run(lstm_layer, x, {"h_0": (h, width), "c_0": (c, self.hidden_size)}, lengths)


class GRU(_Recurrent):
    """PyTorch's GRU. It takes `lengths`, and saves its gates, as `LSTM` does."""

    _gates = 3

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        name: str | None = None,
        dtype: Any = "float32",
        rng: Rng = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *options, name=name, dtype=dtype, rng=rng)

    def forward(self, x: Any, hx: Any = None, lengths: Any = None) -> tuple[Value, Value]:
        """Returns `output, h_n`. `lengths` is as for `LSTM`."""
        if isinstance(hx, tuple):
            raise GraphError("GRU: the state is one value, h_0, and not a tuple")
        output, (h,) = self._run(gru_layer, x, {"h_0": (hx, self.hidden_size)}, lengths)
        return output, h
