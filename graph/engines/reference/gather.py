"""Picking along an axis, and its gradient."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def _check(indices: np.ndarray, n: int) -> None:
    bad = indices[(indices < -n) | (indices >= n)]
    if bad.size:
        raise IndexError(int(bad[0]), n)


def gather(outs: Sequence[np.ndarray], ins: Sequence[np.ndarray], params: Sequence[Any]) -> None:
    indices, x = ins
    _check(indices, x.shape[1])
    outs[0][...] = np.take_along_axis(x, indices, 1)


def gather_grad(
    outs: Sequence[np.ndarray], ins: Sequence[np.ndarray], params: Sequence[Any]
) -> None:
    (dx,), (indices, g) = outs, ins
    _check(indices, dx.shape[1])
    outer, inner = np.arange(dx.shape[0])[:, None, None], np.arange(dx.shape[2])
    np.add.at(dx, (outer, indices, inner), g)


KERNELS = {"gather": gather, "gather_grad": gather_grad}
