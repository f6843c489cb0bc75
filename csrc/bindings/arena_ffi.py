"""Writes the C source of `arena._ffi` from the public header: arena_ffi.py HEADER OUTPUT."""

import re
import sys
from pathlib import Path

from cffi import FFI

header, output = sys.argv[1:]
declarations = Path(header).read_text()
declarations = re.sub(r"#ifdef __cplusplus.*?#endif", "", declarations, flags=re.DOTALL)
declarations = re.sub(r"^#(?!define PA_).*$", "", declarations, flags=re.MULTILINE)
# Each module links its own copy of the core, and the list of arenas to lock at a fork is the
# shim's. So only the shim may create an arena or let go of one.
declarations = re.sub(r"^\w+ pa_(create|retain|release)\(.*$", "", declarations, flags=re.MULTILINE)

ffi = FFI()
ffi.cdef(declarations)
ffi.set_source("arena._ffi", '#include "pinarena.h"', compiler_verbose=False)
ffi.emit_c_code(output)
