"""The dtype table of csrc/kernels/shared/dtypes.h: the dtypes that an engine holds.

Every function here raises TypeError for any other dtype.
"""

from __future__ import annotations

from typing import NamedTuple, NoReturn

import numpy as np

from graph.engines import _kernels


class DtypeInfo(NamedTuple):
    id: int
    """Its number in C and CUDA."""
    size: int
    is_float: bool
    compute: np.dtype
    """The dtype that arithmetic on it runs in."""
    rank: int
    """Of two dtypes that meet in an op, the one of higher rank is the result's."""


class _Table(dict[np.dtype, DtypeInfo]):
    def __missing__(self, dtype: object) -> NoReturn:
        known = ", ".join(map(str, self))
        raise TypeError(f"{dtype} is not in the dtype table, which has {known}")


DTYPE_TABLE = _Table({row[0]: DtypeInfo(id, *row[1:]) for id, row in enumerate(_kernels.DTYPES)})
DTYPES = tuple(DTYPE_TABLE)
FLOAT_DTYPES = tuple(dtype for dtype, info in DTYPE_TABLE.items() if info.is_float)

FLOAT32: np.dtype = np.dtype("float32")
FLOAT64: np.dtype = np.dtype("float64")
INT64: np.dtype = np.dtype("int64")
BOOL: np.dtype = np.dtype("bool")


def is_float(dtype: np.dtype) -> bool:
    return DTYPE_TABLE[dtype].is_float


def compute_type(dtype: np.dtype) -> np.dtype:
    return DTYPE_TABLE[dtype].compute


def promote(*dtypes: np.dtype) -> np.dtype:
    """The dtype of the highest rank."""
    return max(dtypes, key=lambda dtype: DTYPE_TABLE[dtype].rank)
