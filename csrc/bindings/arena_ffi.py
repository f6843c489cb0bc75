"""Writes the C source of `arena._ffi` from the public header: arena_ffi.py HEADER OUTPUT."""

import re
import sys
from pathlib import Path

from cffi import FFI

header, output = sys.argv[1:]
# cffi reads plain C and integer constants, but no other preprocessor line.
declarations = Path(header).read_text()
declarations = re.sub(r"#ifdef __cplusplus.*?#endif", "", declarations, flags=re.DOTALL)
declarations = re.sub(r"^#(?!define PA_).*$", "", declarations, flags=re.MULTILINE)

ffi = FFI()
ffi.cdef(declarations)
ffi.set_source("arena._ffi", '#include "pinarena.h"', compiler_verbose=False)
ffi.emit_c_code(output)
