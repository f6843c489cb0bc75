"""The arrays of a wgpu device, which has no array library of its own."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from arena._shim import Block
from arena.devices.base import Device

Shape = tuple[int, ...]
_WRITE_THEIR_FIRST = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}


def flat_bytes(array: np.ndarray) -> np.ndarray:
    """A view of a contiguous array."""
    return array.reshape(-1).view(np.uint8)


class WgpuArray(NDArrayOperatorsMixin):
    """A strided view of device memory. NumPy's operators, functions and methods take it: they
    download it, compute on the host, and give NumPy arrays. Assignment and `out=` write it back.
    Slices, `T`, `transpose` and `reshape` are views, as in NumPy."""

    __slots__ = ("__weakref__", "block", "device", "dtype", "ptr", "shape", "strides")

    def __init__(
        self,
        device: Device,
        block: Block,
        ptr: int,
        shape: Shape,
        dtype: np.dtype,
        strides: Shape | None,
    ) -> None:
        self.device, self.block, self.ptr = device, block, ptr
        self.shape, self.dtype = shape, dtype
        dense = (dtype.itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self.strides = tuple(dense if strides is None else strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    # ---- To the host and back ----

    def get(self) -> np.ndarray:
        """A NumPy copy, in C order."""
        return self._download()[0].copy()

    def _read_only(self) -> np.ndarray:
        """A copy that stands in for it, and so must refuse a write that would be lost."""
        array = self.get()
        array.flags.writeable = False
        return array

    def _download(self) -> tuple[np.ndarray, np.ndarray, int]:
        """A copy in the same layout, the bytes that it views, and their address on the device."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides)]
        below = -sum(it for it in reaches if it < 0) if self.size else 0
        span = np.empty(sum(map(abs, reaches)) + self.itemsize if self.size else 0, np.uint8)
        self.device.download(span, self.ptr - below)
        return np.ndarray(self.shape, self.dtype, span, below, self.strides), span, self.ptr - below

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("the host cannot read a wgpu array without a copy")
        return np.asarray(self.get(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        targets = inputs[:1] if method == "at" else options.get("out", ())
        return _call_on_host(getattr(ufunc, method), inputs, options, targets)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        targets = inputs[:1] if function in _WRITE_THEIR_FIRST else [options.get("out")]
        return _call_on_host(function, inputs, options, targets)

    def __setitem__(self, key: Any, value: Any) -> None:
        array, span, address = self._download()
        array[key] = value
        self.device.upload(address, span)

    def _assign(self, values: np.ndarray) -> None:
        """`self[...] = values` for a result of `get`, with no download if it has no gaps."""
        if self._layout().flags.c_contiguous:
            self.device.upload(self.ptr, values)
        else:
            self[...] = values

    def fill(self, value: Any) -> None:
        self[...] = value

    def astype(self, dtype: Any, **options: Any) -> WgpuArray:
        """A contiguous copy on the device."""
        converted = np.asarray(self.get().astype(dtype, **options), order="C")
        array = self.device.zeros(self.shape, converted.dtype)
        self.device.upload(array.ptr, converted)
        return array

    def __getattr__(self, name: str) -> Any:
        """NumPy's other attributes."""
        if name[0] == "_" or name in ("base", "ctypes", "data") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a wgpu array has no attribute {name!r}")
        return getattr(self._read_only(), name)

    # ---- Views ----

    def _layout(self) -> np.ndarray:
        """A NumPy array with this layout, on which NumPy works out views. It must never be read."""
        return np.lib.stride_tricks.as_strided(np.empty(1, self.dtype), self.shape, self.strides)

    def _like(self, view: np.ndarray, shift: int = 0) -> WgpuArray:
        ptr = self.ptr + shift
        return WgpuArray(self.device, self.block, ptr, view.shape, view.dtype, view.strides)

    def __getitem__(self, key: Any) -> Any:
        keys = key if type(key) is tuple else (key,)
        integers = sum(type(it) is int or isinstance(it, np.integer) for it in keys)
        others = sum(it is None or it is ... or type(it) is slice for it in keys)
        if integers + others < len(keys):
            return self.get()[key]
        layout = self._layout()
        view = layout[keys if any(it is ... for it in keys) else (*keys, ...)]
        array = self._like(view, view.ctypes.data - layout.ctypes.data)
        return array if others or array.ndim else array.get()[()]

    def transpose(self, *axes: Any) -> WgpuArray:
        return self._like(self._layout().transpose(*axes))

    @property
    def T(self) -> WgpuArray:
        return self.transpose()

    def reshape(self, *shape: Any, order: Any = "C", copy: bool | None = None) -> Any:
        """A view if it is contiguous, and otherwise a read-only NumPy copy."""
        if copy:
            return self.get().reshape(*shape, order=order)
        if self._layout().flags.c_contiguous and order == "C":
            return self._like(self._layout().reshape(*shape))
        if copy is not None:
            raise ValueError("reshape: only a contiguous wgpu array has a view, and in C order")
        return self._read_only().reshape(*shape, order=order)

    # ---- Python's protocols ----

    def __len__(self) -> int:
        return len(self._layout())

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self))) if self.ndim > 1 else iter(self.get())

    def __contains__(self, value: Any) -> bool:
        return value in self.get()

    def __bool__(self) -> bool:
        return bool(self.get())

    def __int__(self) -> int:
        return int(self.get())

    def __index__(self) -> int:
        return operator.index(self.get())

    def __float__(self) -> float:
        return float(self.get())

    def __format__(self, spec: str) -> str:
        return format(self.get(), spec) if spec else str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a NumPy array."""
        return np.asarray, (self.get(),)

    def __repr__(self) -> str:
        return f"<{self.get()!r} on {self.device.location}>"


def _call_on_host(
    function: Callable[..., Any], inputs: Any, options: Mapping[str, Any], targets: Sequence[Any]
) -> Any:
    """Calls a function of NumPy's on copies, and writes those of its `targets` back."""
    written = {id(it): it for it in targets if type(it) is WgpuArray}
    copies = {key: it.get() for key, it in written.items()}

    def on_host(x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(on_host, x))
        return copies[id(x)] if id(x) in copies else x._read_only() if type(x) is WgpuArray else x

    result = function(*on_host(inputs), **{key: on_host(x) for key, x in options.items()})
    for key, copy in copies.items():
        written[key]._assign(copy)
    return next((written[key] for key, copy in copies.items() if copy is result), result)
