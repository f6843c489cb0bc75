"""Softmax, its logarithms and cross-entropy, worked out in float64."""

import numpy as np
from numpy import ndarray as Array

from graph.engines.modes import LossReduction, SoftmaxKind
from graph.engines.numpy.kernels.indexing import check_indices
from graph.engines.numpy.kernels.rows import as_float64, row_max, row_sum


def softmax(y: Array, x: Array, kind: int) -> None:
    x = as_float64(x)
    shift = row_max(x)
    if kind == SoftmaxKind.LOGSUMEXP:
        shift[np.isinf(shift)] = 0
    log_sum = np.log(row_sum(np.exp(x - shift)))
    if kind == SoftmaxKind.LOGSUMEXP:
        y[...] = (shift + log_sum)[:, 0]
    else:
        y[...] = x - shift - log_sum if kind == SoftmaxKind.LOG else np.exp(x - shift - log_sum)


def softmax_grad(dx: Array, g: Array, saved: Array, kind: int) -> None:
    g, saved = as_float64(g), as_float64(saved)
    if kind == SoftmaxKind.PLAIN:
        dx[...] = (g - row_sum(g * saved)) * saved
    elif kind == SoftmaxKind.LOG:
        dx[...] = g - np.exp(saved) * row_sum(g)
    else:
        largest = row_max(saved)
        terms = np.exp(saved - np.where(largest == -np.inf, 0, largest))
        dx[...] = g[:, None] * terms / np.where(np.isinf(largest), 1, row_sum(terms))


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
    x = as_float64(logits[rows])
    largest = row_max(x)
    log_sum = np.log(row_sum(np.exp(x - largest)))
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
    slopes = np.exp(as_float64(logits[rows]) - stats[rows, :1] - stats[rows, 1:])
    slopes[np.arange(len(rows)), targets[rows]] -= 1
    if reduction == LossReduction.NONE:
        g = g[rows, None]
    dlogits[...] = 0
    dlogits[rows] = slopes * (g / count if reduction == LossReduction.MEAN else g)


KERNELS = [softmax, softmax_grad, cross_entropy, cross_entropy_grad]
