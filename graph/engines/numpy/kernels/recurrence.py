"""An LSTM or a GRU as a loop over time, with its state in float64."""

from typing import Any

import numpy as np
from numpy import ndarray as Array


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _states(shape: tuple[int, ...], *arrays: Array | None) -> list[Any]:
    return [None if x is None else x.astype(np.float64).reshape(shape) for x in arrays]


def recurrence(
    gates: Array | None,
    extra: Array | None,
    hs: Array,
    last_c: Array | None,
    inputs: Array,
    weight: Array,
    bias: Array | None,
    h: Array,
    c: Any,
    mask: Array | None,
    reverse: bool,
) -> None:
    h, c = _states(hs.shape[1:], h, c)
    hs[-1 if reverse else 0] = h
    for t in range(len(inputs))[:: -1 if reverse else 1]:
        active = True if mask is None else mask[t, :, None]
        products = np.einsum("bk,nk->bn", h, weight) + (0 if bias is None else bias)
        if c is None:
            (xr, xz, xn), (hr, hz, saved) = np.split(inputs[t], 3, 1), np.split(products, 3, 1)
            reset, update = _sigmoid(xr + hr), _sigmoid(xz + hz)
            candidate = np.tanh(xn + reset * saved)
            parts, new = [reset, update, candidate], (1 - update) * candidate + update * h
        else:
            i, f, g, o = np.split(inputs[t] + products, 4, 1)
            parts = i, f, g, o = [_sigmoid(i), _sigmoid(f), np.tanh(g), _sigmoid(o)]
            saved, c = c, np.where(active, f * c + i * g, c)
            new = o * np.tanh(c)
        hs[t + 1 - reverse] = h = np.where(active, new, h)
        if gates is not None:
            gates[t] = np.where(active, np.hstack(parts), 0)
        if extra is not None:
            extra[t] = saved
    if last_c is not None:
        last_c[...] = c.reshape(last_c.shape)


def recurrence_grad(
    dinputs: Array,
    dproducts: Array | None,
    dh: Array,
    dc: Array | None,
    gates: Array,
    extra: Array,
    hs: Array,
    weight: Array,
    gs: Array,
    gh: Array,
    gc: Any,
    mask: Array | None,
    reverse: bool,
) -> None:
    gh, gc = _states(hs.shape[1:], gh, gc)
    for t in range(len(gates))[:: 1 if reverse else -1]:
        active = True if mask is None else mask[t, :, None]
        gh, parts = gh + gs[t], gates[t].astype(np.float64)
        if gc is None:
            reset, update, candidate = np.split(parts, 3, 1)
            dn = gh * (1 - update) * (1 - candidate**2)
            dr = dn * extra[t] * reset * (1 - reset)
            dz = gh * (hs[t + reverse] - candidate) * update * (1 - update)
            of_inputs, of_products, direct = [dr, dz, dn], [dr, dz, dn * reset], gh * update
        else:
            i, f, g, o = np.split(parts, 4, 1)
            squashed = np.tanh(f * extra[t] + i * g)
            total = gc + gh * o * (1 - squashed**2)
            di, df = total * g * i * (1 - i), total * extra[t] * f * (1 - f)
            of_inputs = of_products = [di, df, total * i * (1 - g**2), gh * squashed * o * (1 - o)]
            gc, direct = np.where(active, total * f, gc), 0
        dinputs[t] = np.where(active, np.hstack(of_inputs), 0)
        through = np.where(active, np.hstack(of_products), 0)
        if dproducts is not None:
            dproducts[t] = through
        gh = np.einsum("bn,nk->bk", through, weight) + np.where(active, direct, gh)
    dh[...] = gh.reshape(dh.shape)
    if dc is not None:
        dc[...] = gc.reshape(dc.shape)


KERNELS = [recurrence, recurrence_grad]
