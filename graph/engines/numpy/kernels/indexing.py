"""The kernels that make or follow indices."""

import numpy as np
from numpy import ndarray as Array


def check_indices(indices: Array, low: int, limit: int) -> None:
    bad = indices[(indices < low) | (indices >= limit)]
    if bad.size:
        raise IndexError(int(bad[0]), limit)


def arange(out: Array, start: int, step: int) -> None:
    out[...] = start + step * np.arange(out.size)


def gather(out: Array, indices: Array, x: Array) -> None:
    check_indices(indices, -x.shape[1], x.shape[1])
    out[...] = np.take_along_axis(x, indices, 1)


def gather_grad(dx: Array, indices: Array, g: Array) -> None:
    check_indices(indices, -dx.shape[1], dx.shape[1])
    outer, inner = np.arange(dx.shape[0])[:, None, None], np.arange(dx.shape[2])
    np.add.at(dx, (outer, indices, inner), g)


def scatter(out: Array, indices: Array, values: Array, from_end: bool) -> None:
    n = out.shape[1]
    check_indices(indices, -n if from_end else 0, n)
    for j in range(indices.shape[1]):  # NumPy does not promise which of two writes comes last
        np.put_along_axis(out, indices[:, j : j + 1], values[:, j : j + 1], 1)


def embedding(out: Array, ids: Array, table: Array) -> None:
    check_indices(ids, 0, len(table))
    out[...] = table[ids]


def embedding_grad(dtable: Array, ids: Array, g: Array) -> None:
    check_indices(ids, 0, len(dtable))
    np.add.at(dtable, ids, g)


KERNELS = [arange, gather, gather_grad, scatter, embedding, embedding_grad]
