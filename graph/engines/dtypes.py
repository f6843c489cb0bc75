"""The dtype table of csrc/kernels/shared/dtypes.h: the dtypes that an engine holds.

A function that reads the table raises TypeError for any other dtype.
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
NARROW_DTYPES = frozenset(dtype for dtype in FLOAT_DTYPES if DTYPE_TABLE[dtype].compute != dtype)
"""The floats that are only stored. Arithmetic on them runs in their compute dtype."""

BFLOAT16: np.dtype = np.dtype("bfloat16")
FLOAT32: np.dtype = np.dtype("float32")
FLOAT64: np.dtype = np.dtype("float64")
INT64: np.dtype = np.dtype("int64")
BOOL: np.dtype = np.dtype("bool")


def is_float(dtype: np.dtype) -> bool:
    return DTYPE_TABLE[dtype].is_float


def is_narrow(dtype: np.dtype) -> bool:
    return dtype in NARROW_DTYPES


def compute_type(dtype: np.dtype) -> np.dtype:
    return DTYPE_TABLE[dtype].compute


def widened(dtype: np.dtype) -> np.dtype:
    """The compute dtype of a narrow float. Any other dtype stays as it is."""
    return compute_type(dtype) if dtype in NARROW_DTYPES else dtype


def kind_of(dtype: np.dtype) -> str:
    """NumPy's `dtype.kind`, for any dtype. NumPy does not count bfloat16 among the floats."""
    return "f" if dtype in NARROW_DTYPES else dtype.kind


def promote(*dtypes: np.dtype) -> np.dtype:
    """The dtype of the highest rank."""
    return max(dtypes, key=lambda dtype: DTYPE_TABLE[dtype].rank)
