"""Reads what users pass as arrays, and chooses the dtype that an engine will hold it in."""

from __future__ import annotations

import sys
from array import ArrayType
from math import prod
from typing import Any

import numpy as np

from arena import devices
from graph.engines.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    bfloat16,
    is_float,
    is_narrow,
    kind_of,
    named,
)
from graph.engines.errors import GraphError
from graph.engines.tensor import MAX_ELEMENTS, MAX_RANK, Shape

_REGISTERED = 2  # `dtype.isbuiltin` of a dtype that another library has added to NumPy
_EXACT = {("i", "i"), ("i", "u")}  # the (target, source) kinds whose casts need no check


def as_array(given: Any, what: str) -> np.ndarray:
    """A real-valued NumPy array in any layout, without a copy where none is needed."""
    if type(given) is not np.ndarray:
        given = _convert(given, what)
    if given.dtype.isbuiltin == _REGISTERED and not is_narrow(given.dtype):
        given = _widened(given)
    check_array(given, what)
    return given


def has_own_dtype(given: Any) -> bool:
    """Python's numbers, and sequences of them, have none: theirs follows what they meet."""
    names = "dtype", "__array__", "__array_interface__", "__dlpack__"
    return isinstance(given, memoryview | ArrayType) or any(hasattr(given, it) for it in names)


def _convert(given: Any, what: str) -> np.ndarray:
    if isinstance(given, np.ndarray) and np.any(getattr(given, "mask", False)):
        raise GraphError(f"{what} is a masked array with masked entries: fill them first")
    if isinstance(given, list | tuple) and given and getattr(given[0], "shape", None):
        given = [as_array(row, what) for row in given]  # or NumPy would drop their masks
    given = devices.to_host(given)
    try:
        if (torch := sys.modules.get("torch")) and isinstance(given, torch.Tensor):
            return _values_of_tensor(torch, given)
        if hasattr(type(given), "toarray"):  # a sparse array of SciPy's
            return np.asarray(given.toarray())
        # DLPack comes last: it has no way to give shards, packed bits or most narrow floats.
        if hasattr(given, "__dlpack__") and not hasattr(given, "__array__"):
            return np.from_dlpack(given)
        return np.asarray(given)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        kind = type(given).__name__
        raise GraphError(f"{what} (a {kind}) cannot be read as an array: {error}") from error


def _values_of_tensor(torch: Any, t: Any) -> np.ndarray:
    t = t.detach()
    t = t.dequantize() if t.is_quantized else t.to_dense()
    if t.dtype == torch.bfloat16:
        return t.resolve_neg().view(torch.int16).numpy(force=True).view(bfloat16())
    if t.is_floating_point() and t.element_size() < 4:
        t = t.float()
    return t.numpy(force=True)  # which applies the negative and conjugate bits


def _widened(array: np.ndarray) -> np.ndarray:
    """A dtype of another library's, such as float8 or int4, as one that holds all its values."""
    for dtype in (INT64, FLOAT32, FLOAT64):
        if np.can_cast(array.dtype, dtype):
            return array.astype(dtype)
    return array


def check_array(array: Any, what: str) -> None:
    if kind_of(array.dtype) not in "fiub":
        raise GraphError(f"{what} has dtype {array.dtype}: it must hold floats, integers or bools")
    check_shape(array.shape, what)
    if array.dtype.kind == "u" and array.itemsize == 8 and array.size and array.max() >= 2**63:
        raise GraphError(f"{what} holds {array.max()}, which does not fit int64")


def check_shape(shape: Shape, what: str) -> None:
    if len(shape) > MAX_RANK:
        raise GraphError(f"{what} has {len(shape)} axes, and the limit is {MAX_RANK}")
    if shape and min(shape) < 0:
        raise GraphError(f"{what} has a negative size: {shape}")
    # Empty axes count as one, or a kernel's products of the others could overflow.
    if prod(n or 1 for n in shape) > MAX_ELEMENTS:
        raise GraphError(f"{what} has shape {shape}, past the limit of 2**48 elements")


def as_dtype(given: Any, what: str) -> np.dtype:
    """A NumPy dtype, from whatever `np.dtype` takes or from one of PyTorch's dtypes."""
    of_torch = type(given).__module__ == "torch"
    try:
        return named(str(given).removeprefix("torch.") if of_torch else given)
    except (TypeError, ValueError, SyntaxError) as error:
        raise GraphError(f"{what}: {given!r} is not a dtype") from error


def held_as(dtype: Any, what: str = "dtype") -> np.dtype:
    """The engines' dtype for it: float16 widens to float32, and all integers become int64."""
    dtype = as_dtype(dtype, what)
    if is_narrow(dtype):
        return np.dtype(dtype.type)  # in the machine's byte order
    if dtype.kind == "f":
        return FLOAT32 if dtype.itemsize <= 4 else FLOAT64
    if dtype.kind not in "iub":
        raise GraphError(f"{what}: {dtype} is not a float, integer or bool type")
    return BOOL if dtype.kind == "b" else INT64


def check_cast(array: Any, dtype: np.dtype, what: str) -> None:
    """Anything may round to a float. A cast to integers or bools must keep every value."""
    if is_float(dtype) or array.dtype.kind == "b" or (dtype.kind, array.dtype.kind) in _EXACT:
        return
    with np.errstate(invalid="ignore"):
        lost = array[array.astype(dtype) != array]
    if lost.size:
        raise GraphError(f"{what} must be {dtype}, but it is {array.dtype} and holds {lost[0]}")
