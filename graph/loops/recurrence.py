"""One direction of one layer of an LSTM or a GRU. A scan defines each, and kernels fuse it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any

import numpy as np

from graph import ops
from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.leaves import Placeholder, apply, outputs_of
from graph.core.registry import Sample, register
from graph.core.schedule import reachable
from graph.core.value import Value
from graph.engines.dtypes import BOOL
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor
from graph.loops.body import copies
from graph.loops.tracing import scan
from graph.ops.arguments import check_bool
from graph.ops.common import reduce

State = tuple[Value, ...]
"""(h, c) or (h,). Its first part is also the output."""


def lstm_cell(state: State, inputs: Value, weight: Any) -> State:
    h, c = state
    i, f, g, o = ops.split(ops.linear(h, weight) + inputs, 4, -1)
    c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    return ops.sigmoid(o) * ops.tanh(c), c


def gru_cell(state: State, inputs: Value, weight: Any, bias: Any) -> State:
    (h,) = state
    xr, xz, xn = ops.split(inputs, 3, -1)
    hr, hz, hn = ops.split(ops.linear(h, weight, bias), 3, -1)
    candidate = ops.tanh(xn + ops.sigmoid(xr + hr) * hn)
    return (candidate + ops.sigmoid(xz + hz) * (h - candidate),)


def sweep(
    cell: Callable[[State, Value], State], inputs: Value, state: State, mask: Any, reverse: bool
) -> tuple[Value, ...]:
    """The h after each time, and then the last state. Where `mask` is false the state stays."""

    def body(state: State, now: tuple[Value, Value | None]) -> tuple[State, Value]:
        new = cell(state, now[0])
        if now[1] is not None:
            new = tuple([ops.where(now[1], *pair) for pair in zip(new, state)])
        return new, new[0]

    last, hs = scan(body, state, (inputs, mask), reverse=reverse)
    return hs, *last


class Recurrence(Composite):
    """Its operands are inputs, weight, bias, h, c and mask. It is an LSTM if it has a c."""

    floats = (0, 1, 2, 3, 4)
    kernels = ("recurrence", "recurrence_grad")

    def __init__(self, has_c: bool, reverse: bool) -> None:
        self.name, self.outputs, self.gates = ("lstm", 3, 4) if has_c else ("gru", 2, 3)
        self.reverse = check_bool(reverse, f"{self.name}: reverse")
        self._traced: tuple[list[Any], tuple[Value, ...]] | None = None

    def has_gradient(self, position: int) -> bool:
        return position in self.floats

    def infer(self, inputs: Tensor, weight: Tensor, *others: Tensor | None) -> list[Spec]:
        if inputs.ndim < 2 or inputs.shape[-1] % self.gates:
            raise GraphError(f"inputs must be (time, ..., {self.gates} * n), not {inputs.shape}")
        *leading, width = inputs.shape
        state = (*leading[1:], width // self.gates)
        shapes = (width, state[-1]), (width,), state, state, (*leading, 1)
        for name, x, shape in zip(("weight", "bias", "h", "c", "mask"), (weight, *others), shapes):
            if x is not None and x.shape != shape:
                raise GraphError(f"{name} must have shape {shape}, not {x.shape}")
        results = (leading[0], *state), state, state
        return [Spec(shape, inputs.dtype) for shape in results[: self.outputs]]

    def define(self, ctx: Context, *operands: Any) -> list[Value]:
        if self._traced is None:  # once, so that the scan keeps its plans
            leaves: list[Any] = [x if x is None else Placeholder("operand") for x in operands]
            inputs, weight, bias, h, c, mask = leaves
            if c is None:
                cell, state = partial(gru_cell, weight=weight, bias=bias), (h,)
            else:
                cell, state = partial(lstm_cell, weight=weight), (h, c)  # type: ignore[assignment]
            self._traced = leaves, sweep(cell, inputs, state, mask, self.reverse)
        leaves, results = self._traced
        return copies(results, reachable(results), dict(zip(map(id, leaves), operands)))

    def forward(self, ctx: Context, *operands: Any) -> tuple[Tensor, ...]:
        inputs, weight, bias, h, c, mask = (x and ctx.contiguous(x) for x in operands)
        dtype, time, n = inputs.dtype, inputs.shape[0], h.shape[-1]
        batch = prod(h.shape[:-1])
        inputs = ctx.reshape(inputs, (time, batch, self.gates * n))
        mask = mask and ctx.reshape(ctx.cast(mask, BOOL), (time, batch))
        hs, last_c = ctx.empty((time + 1, batch, n), dtype), c and ctx.empty(*c.spec)
        gates = extra = None
        if True in ctx.needs:
            gates, extra = ctx.empty(*inputs.spec), ctx.empty((time, batch, n), dtype)
        outs, ins = (gates, extra, hs, last_c), (inputs, weight, bias, h, c, mask)
        ctx.launch("recurrence", outs, ins, (self.reverse,))
        ctx.save(gates, extra, hs, weight, mask)
        after, last = (0, 0) if self.reverse else (1, time)
        results = hs.narrow(0, after, time), hs.narrow(0, last, 1), last_c
        return tuple([ctx.reshape(x, spec.shape) for x, spec in zip(results, ctx.specs)])

    def backward(self, ctx: Context, grad: Any) -> list[Tensor | None]:
        gates, extra, hs, weight, mask = ctx.saved
        gs, gh, *rest = (
            ctx.full(*spec, 0) if g is None else ctx.contiguous(g)
            for g, spec in zip(grad, ctx.specs)
        )
        gc = rest[0] if rest else None
        dinputs, dproducts = ctx.empty(*gates.spec), None if gc else ctx.empty(*gates.spec)
        dh, dc = ctx.empty(*gh.spec), gc and ctx.empty(*gc.spec)
        ins = gates, extra, hs, weight, ctx.reshape(gs, extra.shape), gh, gc, mask
        ctx.launch("recurrence_grad", (dinputs, dproducts, dh, dc), ins, (self.reverse,))
        (time, batch, width), dweight, dbias = gates.shape, None, None
        rows = ctx.reshape(dproducts or dinputs, (time * batch, width))
        if ctx.needs[1]:
            before = ctx.reshape(hs.narrow(0, self.reverse, time), (time * batch, hs.shape[2]))
            dweight = ctx.empty(*weight.spec)
            ctx.launch("matmul", (dweight,), (rows.swapped(), before), (None,))
        if ctx.needs[2]:
            dbias = reduce(ctx, rows, (0,), (width,))
        return [ctx.reshape(dinputs, ctx.inputs[0].shape), dweight, dbias, dh, dc]


def _samples(gates: int, rng: np.random.Generator) -> Iterator[Sample]:
    for leading, n, masked, reverse in [
        ((3, 2), 3, False, False),
        ((3, 2), 2, True, True),
        ((2,), 2, False, True),
        ((0, 2), 1, False, False),
        ((2, 0), 1, True, False),
    ]:
        inputs, weight = rng.normal(size=(*leading, gates * n)), rng.normal(size=(gates * n, n))
        h, c = (rng.normal(size=(*leading[1:], n)) for _ in range(2))
        others = (h, c) if gates == 4 else (None if masked else rng.normal(size=gates * n), h)
        mask = rng.random((*leading, 1)) < 0.6 if masked else None
        yield Sample(inputs, weight, *others, mask=mask, reverse=reverse)


def _torch_sweep(torch: Any, step: Any, inputs: Any, state: Any, mask: Any, reverse: bool) -> Any:
    """`step(x, state, identity)` is PyTorch's cell, which has a weight for its input too."""
    identity = torch.eye(inputs.shape[-1]).to(inputs)
    hs = state[0].expand(len(inputs), *state[0].shape).clone()
    for t in range(len(inputs))[:: -1 if reverse else 1]:
        new = step(torch.atleast_2d(inputs[t]), torch.atleast_2d(state), identity)
        new = [it.reshape(state[0].shape) for it in new]
        state = new if mask is None else [torch.where(mask[t], *pair) for pair in zip(new, state)]
        hs[t] = state[0]
    return hs, *state


def _torch_lstm(torch: Any, inputs: Any, weight: Any, h: Any, c: Any, **options: Any) -> Any:
    def step(x: Any, state: Any, identity: Any) -> Any:
        return torch.lstm_cell(x, state, identity, weight)

    return _torch_sweep(torch, step, inputs, [h, c], **options)


def _torch_gru(torch: Any, inputs: Any, weight: Any, bias: Any, h: Any, **options: Any) -> Any:
    def step(x: Any, state: Any, identity: Any) -> Any:
        return [torch.gru_cell(x, state[0], identity, weight, None, bias)]

    return _torch_sweep(torch, step, inputs, [h], **options)


_RECORD: dict[str, Any] = {"tolerance": "accumulating", "mixes_rows": "Its first axis is time."}


@register(partial(_samples, 4), _torch_lstm, **_RECORD)
def lstm(
    inputs: Any, weight: Any, h: Any, c: Any, mask: Any = None, reverse: bool = False
) -> tuple[Value, ...]:
    """`sweep` of `lstm_cell`. `inputs` are the gates' terms that do not depend on the state."""
    op = Recurrence(True, reverse)
    return outputs_of(apply(op, inputs, weight, None, h, c, mask, optional=(2, 5)))


@register(partial(_samples, 3), _torch_gru, **_RECORD)
def gru(
    inputs: Any, weight: Any, bias: Any, h: Any, mask: Any = None, reverse: bool = False
) -> tuple[Value, ...]:
    """`sweep` of `gru_cell`."""
    op = Recurrence(False, reverse)
    return outputs_of(apply(op, inputs, weight, bias, h, None, mask, optional=(2, 4, 5)))
