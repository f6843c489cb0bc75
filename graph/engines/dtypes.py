"""The dtype table of csrc/kernels/shared/dtypes.h: the dtypes that an engine holds.

A function that reads the table raises TypeError for any other dtype.

Importing ml_dtypes can take longer than importing all of this package, so that waits for the first
call of `bfloat16()`, which a float32 program never makes.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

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


_ROWS = {row[0]: DtypeInfo(id, *row[1:]) for id, row in enumerate(_kernels.DTYPES)}
DTYPE_NAMES = tuple(_ROWS)
FLOAT_NAMES = tuple(name for name, info in _ROWS.items() if info.is_float)
_NARROW_NAMES = frozenset(name for name in FLOAT_NAMES if _ROWS[name].compute.name != name)


class _Table(dict[np.dtype, DtypeInfo]):
    def __missing__(self, dtype: Any) -> DtypeInfo:
        if not (isinstance(dtype, np.dtype) and is_narrow(dtype)):
            raise TypeError(f"{dtype} is not in the dtype table, which has {', '.join(_ROWS)}")
        return self.setdefault(dtype, _ROWS[dtype.name])


DTYPES = tuple(np.dtype(name) for name in _ROWS if name not in _NARROW_NAMES)
"""The table's dtypes that are built into NumPy, which are all but the narrow floats."""
DTYPE_TABLE = _Table({dtype: _ROWS[dtype.name] for dtype in DTYPES})
"""A narrow float joins it when it is first looked up."""

FLOAT32: np.dtype = np.dtype("float32")
FLOAT64: np.dtype = np.dtype("float64")
INT64: np.dtype = np.dtype("int64")
BOOL: np.dtype = np.dtype("bool")


@cache
def bfloat16() -> np.dtype:
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def named(name: Any) -> np.dtype:
    """`np.dtype`, which knows "bfloat16" only once ml_dtypes is imported."""
    return bfloat16() if isinstance(name, str) and name == "bfloat16" else np.dtype(name)


def is_float(dtype: np.dtype) -> bool:
    return DTYPE_TABLE[dtype].is_float


def is_narrow(dtype: np.dtype) -> bool:
    """Whether it is a float that is only stored. Arithmetic on it runs in its compute dtype."""
    return dtype.type.__name__ in _NARROW_NAMES


def compute_type(dtype: np.dtype) -> np.dtype:
    return DTYPE_TABLE[dtype].compute


def widened(dtype: np.dtype) -> np.dtype:
    """The compute dtype of a narrow float. Any other dtype stays as it is."""
    return compute_type(dtype) if is_narrow(dtype) else dtype


def kind_of(dtype: np.dtype) -> str:
    """NumPy's `dtype.kind`, for any dtype. NumPy does not count bfloat16 among the floats."""
    return "f" if is_narrow(dtype) else dtype.kind


def promote(*dtypes: np.dtype) -> np.dtype:
    """The dtype of the highest rank."""
    return max(dtypes, key=lambda dtype: DTYPE_TABLE[dtype].rank)
