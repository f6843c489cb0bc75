"""Both bindings run on one copy of the C core."""

import ctypes
import re
from pathlib import Path

from arena import _ffi, _shim, get_include


def declared_functions():
    header = Path(get_include(), "pinarena.h").read_text()
    return re.findall(r"^\w[\w ]* \*?(pa_\w+)\(", header, re.MULTILINE)


def test_both_modules_find_each_function_of_the_header_at_one_address():
    modules = [ctypes.CDLL(module.__file__) for module in (_ffi, _shim)]
    functions = declared_functions()
    assert {"pa_create", "pa_retain", "pa_release", "pa_malloc"} <= set(functions)
    for name in functions:
        assert hasattr(_ffi.lib, name)
        first, second = (ctypes.cast(module[name], ctypes.c_void_p).value for module in modules)
        assert first == second, name


def test_a_renamed_flag_keeps_its_released_name():
    assert _ffi.lib.PA_DOOMED == _ffi.lib.PA_DEFERRED_TO_RESET == 16
