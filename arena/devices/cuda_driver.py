"""Calls the CUDA driver through ctypes, in one context and from any thread."""

import ctypes
from collections.abc import Mapping
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint64
from ctypes import c_void_p as handle
from typing import Any, ClassVar, Self

CU_STREAM_PER_THREAD = 2  # as in cuda.h


class DriverContext:
    """A CUDA context. A subclass that needs more of the driver adds to `prototypes`."""

    prototypes: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "cuGetErrorName": (c_int, POINTER(c_char_p)),
        "cuCtxPushCurrent_v2": (handle,),
        "cuCtxPopCurrent_v2": (POINTER(handle),),
        "cuMemcpyHtoDAsync_v2": (c_uint64, handle, c_size_t, handle),
        "cuMemcpyDtoHAsync_v2": (handle, c_uint64, c_size_t, handle),
        "cuMemcpyDtoDAsync_v2": (c_uint64, c_uint64, c_size_t, handle),
        "cuMemsetD8Async": (c_uint64, c_ubyte, c_size_t, handle),
        "cuStreamSynchronize": (handle,),
    }

    def __init__(self, library: ctypes.CDLL, context: int) -> None:
        self._context = context
        self._api = {name: library[name] for name in self.prototypes}
        for name, function in self._api.items():
            function.argtypes = self.prototypes[name]

    def call(self, name: str, *arguments: Any) -> None:
        """Raises RuntimeError if it fails. The calling thread keeps the context that it had."""
        api = self._api
        status = api["cuCtxPushCurrent_v2"](self._context)
        if status == 0:
            try:
                status = api[name](*arguments)
            finally:
                api["cuCtxPopCurrent_v2"](byref(handle()))
        if status != 0:
            text = c_char_p()
            api["cuGetErrorName"](status, byref(text))
            raise RuntimeError(f"{name} failed: {text.value.decode() if text.value else status}")

    def new(self, kind: Any, name: str, *arguments: Any) -> Any:
        """A call whose first argument receives its result."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return result


class FillContext(ctypes.Structure):
    """What `cuda_fill` in csrc/bindings/arena_cuda_fill.c needs to call the driver."""

    _fields_ = [
        (name, handle) for name in ("context", "stream", "push_context", "pop_context", "memset32")
    ]

    @classmethod
    def of(cls, library: ctypes.CDLL, context: int, stream: int) -> Self:
        names = ("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuMemsetD32Async")
        return cls(context, stream, *(ctypes.cast(getattr(library, it), handle) for it in names))
