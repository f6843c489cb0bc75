"""Puts the CUDA runtime calls of CuPy's streams, devices and pool over the emulated driver.

CuPy's modules look these C functions up as they are imported, so this must come before `import
cupy`, in a process of its own.
"""

import ctypes
import sys
from ctypes import PYFUNCTYPE, byref, c_int, c_size_t, c_ssize_t, c_void_p, py_object

from support.host_device import library

from arena.devices import cuda_driver

_driver = cuda_driver.Driver(library())
_functions = []
initialised = set()
"""The GPUs on which the runtime has made a context, which takes hundreds of megabytes."""


def get_device():
    has_context = _driver.new(c_void_p, "cuCtxGetCurrent")
    return _driver.new(c_int, "cuCtxGetDevice").value if has_context else 0


def set_device(index):
    initialised.add(index)
    _driver.call("cuCtxSetCurrent", _driver.new(c_void_p, "cuDevicePrimaryCtxRetain", index))


def create_stream(flags, priority):
    set_device(get_device())
    stream = c_void_p()
    assert library().cuStreamCreate(byref(stream), flags) == 0
    return stream.value


def malloc(nbytes):
    set_device(get_device())
    return _driver.new(ctypes.c_uint64, "cuMemAlloc_v2", nbytes).value


def _replace(runtime, name, function, result, *arguments):
    """Cython's last argument says whether a subclass may override the function."""
    pointer = PYFUNCTYPE(result, *arguments, c_int)(lambda *given: function(*given[:-1]))
    _functions.append(pointer)
    set_pointer = PYFUNCTYPE(c_int, py_object, c_void_p)(("PyCapsule_SetPointer", ctypes.pythonapi))
    set_pointer(runtime.__pyx_capi__[name], ctypes.cast(pointer, c_void_p))
    setattr(runtime, name, function)


def install():
    assert "cupy" not in sys.modules
    from cupy_backends.cuda.api import runtime

    _replace(runtime, "getDeviceCount", lambda: _driver.new(c_int, "cuDeviceGetCount").value, c_int)
    _replace(runtime, "getDevice", get_device, c_int)
    _replace(runtime, "setDevice", set_device, py_object, c_int)
    _replace(runtime, "streamCreateWithPriority", create_stream, c_ssize_t, c_int, c_int)
    _replace(runtime, "streamDestroy", lambda _: None, py_object, c_ssize_t)
    _replace(runtime, "malloc", malloc, c_ssize_t, c_size_t)
    _replace(runtime, "free", lambda _: None, py_object, c_ssize_t)
    c_int.in_dll(library(), "default_streams").value = True
    cuda_driver.load_library = library
