"""Kernels that work along rows. They compute in float64 and round once, on the way out."""

import numpy as np
from numpy import ndarray as Array

from graph.engines.dtypes import INT64
from graph.engines.modes import LossReduction, ReduceKind, SoftmaxKind
from graph.engines.reference.indexing import check_indices

_UFUNCS = {ReduceKind.SUM: np.add, ReduceKind.MAX: np.maximum, ReduceKind.MIN: np.minimum}


def _wide(x: Array) -> Array:
    return x.astype(np.float64, order="C")


def _sum(x: Array) -> Array:
    return x.sum(axis=-1, keepdims=True)


def _max(x: Array) -> Array:
    return x.max(axis=-1, keepdims=True, initial=-np.inf)


def reduce(out: Array, x: Array, kind: int, divisor: float) -> None:
    if x.dtype == INT64:
        out[...] = _UFUNCS[kind].reduce(x, axis=1)
        return
    x = _wide(x.transpose(0, 2, 1))
    if kind == ReduceKind.SUM:
        result = _sum(x) / divisor
    else:
        result = _max(x) if kind == ReduceKind.MAX else -_max(-x)
    out[...] = result[..., 0]


def softmax(y: Array, x: Array, kind: int) -> None:
    x = _wide(x)
    shift = _max(x)
    if kind == SoftmaxKind.LOGSUMEXP:
        shift[np.isinf(shift)] = 0
    log_sum = np.log(_sum(np.exp(x - shift)))
    if kind == SoftmaxKind.LOGSUMEXP:
        y[...] = (shift + log_sum)[:, 0]
    else:
        y[...] = x - shift - log_sum if kind == SoftmaxKind.LOG else np.exp(x - shift - log_sum)


def softmax_grad(dx: Array, g: Array, saved: Array, kind: int) -> None:
    g, saved = _wide(g), _wide(saved)
    if kind == SoftmaxKind.PLAIN:
        dx[...] = (g - _sum(g * saved)) * saved
    elif kind == SoftmaxKind.LOG:
        dx[...] = g - np.exp(saved) * _sum(g)
    else:
        largest = _max(saved)
        terms = np.exp(saved - np.where(largest == -np.inf, 0, largest))
        dx[...] = g[:, None] * terms / np.where(np.isinf(largest), 1, _sum(terms))


def norm(
    y: Array,
    stats: Array,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    center: bool,
) -> None:
    x, n = _wide(x), x.shape[1]
    mean = _sum(x) / n if center else np.zeros((len(x), 1))
    rstd = 1 / np.sqrt(_sum((x - mean) ** 2) / n + eps)
    stats[...] = np.hstack([mean, rstd])
    y[...] = (x - mean) * rstd * (1 if weight is None else weight) + (0 if bias is None else bias)


def norm_grad(
    dx: Array | None,
    dweight: Array | None,
    dbias: Array | None,
    g: Array,
    x: Array,
    weight: Array | None,
    stats: Array,
    addend: Array | None,
    center: bool,
) -> None:
    g, n, mean, rstd = _wide(g), x.shape[1], stats[:, :1], stats[:, 1:]
    normalized = (_wide(x) - mean) * rstd
    if dweight is not None:
        dweight[...] = (g * normalized).sum(axis=0)
    if dbias is not None:
        dbias[...] = g.sum(axis=0)
    if dx is not None:
        u = g if weight is None else g * weight
        shift = _sum(u) / n if center else 0
        own = ((u - shift - normalized * _sum(u * normalized) / n) * rstd).astype(dx.dtype)
        dx[...] = own if addend is None else own + addend


def cross_entropy(
    loss: Array,
    stats: Array,
    count: Array,
    logits: Array,
    targets: Array,
    ignore_index: int,
    reduction: int,
) -> None:
    (rows,) = np.nonzero(targets != ignore_index)
    check_indices(targets[rows], 0, logits.shape[1])
    x = _wide(logits[rows])
    largest = _max(x)
    log_sum = np.log(_sum(np.exp(x - largest)))
    stats[...] = 0
    stats[rows] = np.hstack([largest, log_sum])
    count[...] = len(rows)
    losses = np.zeros(len(targets))
    losses[rows] = -(x - largest - log_sum)[np.arange(len(rows)), targets[rows]]
    divisor = max(len(rows), 1) if reduction == LossReduction.MEAN else 1
    loss[...] = losses if reduction == LossReduction.NONE else losses.sum() / divisor


def cross_entropy_grad(
    dlogits: Array,
    logits: Array,
    targets: Array,
    stats: Array,
    count: Array,
    g: Array,
    ignore_index: int,
    reduction: int,
) -> None:
    (rows,) = np.nonzero(targets != ignore_index)
    slopes = np.exp(_wide(logits[rows]) - stats[rows, :1] - stats[rows, 1:])
    slopes[np.arange(len(rows)), targets[rows]] -= 1
    if reduction == LossReduction.NONE:
        g = g[rows, None]
    dlogits[...] = 0
    dlogits[rows] = slopes * (g / count if reduction == LossReduction.MEAN else g)


KERNELS = [reduce, softmax, softmax_grad, norm, norm_grad, cross_entropy, cross_entropy_grad]
