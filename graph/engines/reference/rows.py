"""Kernels that work along rows. They compute in float64 and round once, on the way out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Arrays = Sequence[Any]  # NumPy arrays, and None for an operand that was left out


def _wide(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64, order="C")


def _sum(x: np.ndarray) -> np.ndarray:
    return x.sum(axis=-1, keepdims=True)


def _max(x: np.ndarray) -> np.ndarray:
    return x.max(axis=-1, keepdims=True, initial=-np.inf)


def reduce(outs: Arrays, ins: Arrays, params: Sequence[Any]) -> None:
    kind, divisor = params
    if ins[0].dtype == np.int64:
        outs[0][...] = (np.sum, np.max, np.min)[kind](ins[0], axis=1)
        return
    x = _wide(ins[0].transpose(0, 2, 1))
    result = _sum(x) / divisor if kind == 0 else _max(x) if kind == 1 else -_max(-x)
    outs[0][...] = result[..., 0]


def softmax(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    x = _wide(ins[0])
    shift = _max(x)
    if params[0] == 2:
        shift[np.isinf(shift)] = 0
    log_sum = np.log(_sum(np.exp(x - shift)))
    if params[0] == 2:
        outs[0][...] = (shift + log_sum)[:, 0]
    else:
        outs[0][...] = x - shift - log_sum if params[0] == 1 else np.exp(x - shift - log_sum)


def softmax_grad(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    g, saved = map(_wide, ins)
    if params[0] == 0:
        outs[0][...] = (g - _sum(g * saved)) * saved
    elif params[0] == 1:
        outs[0][...] = g - np.exp(saved) * _sum(g)
    else:
        most = _max(saved)
        terms = np.exp(saved - np.where(most == -np.inf, 0, most))
        outs[0][...] = g[:, None] * terms / np.where(np.isinf(most), 1, _sum(terms))


def norm(outs: Arrays, ins: Arrays, params: Sequence[Any]) -> None:
    (y, stats), (x, weight, bias), (eps, center) = outs, ins, params
    x, n = _wide(x), x.shape[1]
    mean = _sum(x) / n if center else np.zeros((len(x), 1))
    inverse = 1 / np.sqrt(_sum((x - mean) ** 2) / n + eps)
    stats[...] = np.hstack([mean, inverse])
    y[...] = (x - mean) * inverse * (1 if weight is None else weight) + (
        0 if bias is None else bias
    )


def norm_grad(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    (dx, dweight, dbias), (g, x, weight, stats, addend) = outs, ins
    g, n, mean, inverse = _wide(g), x.shape[1], stats[:, :1], stats[:, 1:]
    unit = (_wide(x) - mean) * inverse
    if dweight is not None:
        dweight[...] = (g * unit).sum(axis=0)
    if dbias is not None:
        dbias[...] = g.sum(axis=0)
    if dx is not None:
        u = g if weight is None else g * weight
        shift = _sum(u) / n if params[0] else 0
        own = ((u - shift - unit * _sum(u * unit) / n) * inverse).astype(dx.dtype)
        dx[...] = own if addend is None else own + addend


def _check_indices(indices: np.ndarray, limit: int) -> None:
    bad = indices[(indices < 0) | (indices >= limit)]
    if bad.size:
        raise IndexError(int(bad[0]), limit)


def cross_entropy(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    (loss, stats, count), (logits, targets), (ignore_index, reduction) = outs, ins, params
    (rows,) = np.nonzero(targets != ignore_index)
    _check_indices(targets[rows], logits.shape[1])
    x = _wide(logits[rows])
    most = _max(x)
    log_sum = np.log(_sum(np.exp(x - most)))
    stats[...] = 0
    stats[rows] = np.hstack([most, log_sum])
    count[...] = len(rows)
    losses = np.zeros(len(targets))
    losses[rows] = -(x - most - log_sum)[np.arange(len(rows)), targets[rows]]
    divisor = max(len(rows), 1) if reduction == 2 else 1
    loss[...] = losses if reduction == 0 else losses.sum() / divisor


def cross_entropy_grad(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    (logits, targets, stats, count, g), (ignore_index, reduction) = ins, params
    (rows,) = np.nonzero(targets != ignore_index)
    slopes = np.exp(_wide(logits[rows]) - stats[rows, :1] - stats[rows, 1:])
    slopes[np.arange(len(rows)), targets[rows]] -= 1
    scale = g[rows, None] if reduction == 0 else g / count if reduction == 2 else g
    outs[0][...] = 0
    outs[0][rows] = slopes * scale


def embedding(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    ids, table = ins
    _check_indices(ids, len(table))
    outs[0][...] = table[ids]


def embedding_grad(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    ids, g = ins
    _check_indices(ids, len(outs[0]))
    np.add.at(outs[0], ids, g)


KERNELS = {
    "reduce": reduce,
    "softmax": softmax,
    "softmax_grad": softmax_grad,
    "norm": norm,
    "norm_grad": norm_grad,
    "cross_entropy": cross_entropy,
    "cross_entropy_grad": cross_entropy_grad,
    "embedding": embedding,
    "embedding_grad": embedding_grad,
}
