"""An LSTM or a GRU, as a matrix product and a cell for each time."""

from __future__ import annotations

from typing import Any

from graph.engines.cuda.launches.matmul import matmul
from graph.engines.cuda.launches.programs import map_
from graph.engines.cuda.lowering import Lowering
from graph.engines.program import single
from graph.engines.tensor import Tensor


def _at(t: Tensor | None, time: int) -> Any:
    """One time step of a tensor whose first axis is time, or None for None."""
    return t and Tensor(
        t.buffer, t.offset + time * t.strides[0], t.shape[1:], t.strides[1:], t.dtype
    )


def _state(t: Tensor, batch: int) -> Tensor:
    """Views a contiguous state as (batch, n), whatever its leading axes."""
    return Tensor(t.buffer, t.offset, (batch, t.shape[-1]), (t.shape[-1], 1), t.dtype)


def _copy(to: Lowering, out: Tensor | None, x: Tensor | None, batch: int) -> None:
    if out is not None and x is not None:
        map_(to, [_state(out, batch)], [_state(x, batch)], single(None, x.dtype, (None,)))


def _product(to: Lowering, out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None) -> None:
    if addend is None:
        matmul(to, [out], a, b, [], None)
    else:
        matmul(to, [out], a, b, [addend], single("add", out.dtype, (None, None)))


def recurrence(
    to: Lowering,
    gates: Tensor | None,
    extra: Tensor | None,
    hs: Tensor,
    last_c: Tensor | None,
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    h: Tensor,
    c: Tensor | None,
    mask: Tensor | None,
    reverse: bool,
) -> None:
    (times, batch, width), n = inputs.shape, weight.shape[1]
    products = to.scratch((batch, width), hs.dtype)
    _copy(to, _at(hs, times if reverse else 0), h, batch)
    _copy(to, last_c, c, batch)
    for t in range(times)[:: -1 if reverse else 1]:
        previous, now = _at(hs, t + reverse), _at(inputs, t)
        _product(to, products, previous, weight.swapped(), bias if c is None else now)
        outs = _at(gates, t) or products, _at(extra, t), _at(hs, t + 1 - reverse), last_c
        arguments = batch, n, _at(mask, t), *outs, products, now, previous
        to.threads("recurrence.cell", hs.dtype, batch * n, *arguments)


def recurrence_grad(
    to: Lowering,
    dinputs: Tensor,
    dproducts: Tensor | None,
    dh: Tensor,
    dc: Tensor | None,
    gates: Tensor,
    extra: Tensor,
    hs: Tensor,
    weight: Tensor,
    gs: Tensor,
    gh: Tensor,
    gc: Tensor | None,
    mask: Tensor | None,
    reverse: bool,
) -> None:
    times, batch, n = extra.shape
    direct = to.scratch((batch, n), hs.dtype)
    _copy(to, dh, gh, batch)
    _copy(to, dc, gc, batch)
    for t in range(times)[:: 1 if reverse else -1]:
        outs = _at(dinputs, t), _at(dproducts, t), direct, dh, dc
        ins = _at(gs, t), _at(gates, t), _at(extra, t), _at(hs, t + reverse)
        to.threads("recurrence.cell_grad", hs.dtype, batch * n, batch, n, _at(mask, t), *outs, *ins)
        _product(to, _state(dh, batch), _at(dproducts or dinputs, t), weight, direct)


LOWERINGS = [recurrence, recurrence_grad]
