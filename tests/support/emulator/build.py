"""Builds the emulated driver, and CUDA sources for it, with g++. Builds are kept under build/."""

import fcntl
import hashlib
import os
import re
import subprocess
from functools import cache
from pathlib import Path

from graph.engines import _kernels
from graph.engines.cuda import compiler

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "emulator"
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-math-errno", f"-I{HERE}"]
FLAGS += ["-mfma"] if "avx2" in _kernels.ISAS else []
# Any build checks the alignment of what `vector_at` gives. This one checks that of every access.
SANITIZERS = ["-fsanitize=address,alignment", "-fsanitize-undefined-trap-on-error"]


def _build(text, flags, included=None):
    headers = [path.read_text() for path in sorted(HERE.glob("*.h"))], included
    key = hashlib.sha256(repr((text, headers, FLAGS, flags)).encode()).hexdigest()[:24]
    CACHE.mkdir(parents=True, exist_ok=True)
    library, partial = CACHE / f"{key}.so", CACHE / f"{key}.partial"
    with open(CACHE / f"{key}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test processes share the work
        if not library.exists():
            command = ["g++", *FLAGS, "-o", partial, "-xc++", "-", "-xnone", *flags]
            done = subprocess.run(command, input=text, text=True, capture_output=True, env=_env())
            if done.returncode:
                raise RuntimeError(f"g++ failed:\n{done.stderr[:4000]}")
            partial.rename(library)
    return library


def _env():
    return {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}


@cache
def fibers():
    """A library of its own, so that a change to the driver rebuilds no module."""
    flags = ["-fno-omit-frame-pointer", "-fcf-protection=none", "-fno-semantic-interposition"]
    return _build((HERE / "fibers.cpp").read_text(), ["-O2", *flags])


@cache
def driver():
    parts = "driver.cpp", "driver_memory.cpp", "driver_launches.cpp"
    text = "".join((HERE / name).read_text() for name in parts)
    return _build(text, ["-O1", str(fibers()), "-ldl"])


def for_pytorch(root):
    """`root` is the folder of the installed package."""
    flags = ["-std=c++20", f"-isystem{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
    return _build((HERE / "pytorch.cpp").read_text(), flags, (root / "version.py").read_text())


def module(text, *libraries):
    """Under AddressSanitizer if the process has it preloaded."""
    names = re.findall(r"^\w*KERNEL (\w+)\(", text, re.MULTILINE)
    exports = "".join(f"EXPORT({name})\n" for name in names)
    sanitized = "libasan" in os.environ.get("LD_PRELOAD", "")
    options = ["-Og", "-g1", *SANITIZERS] if sanitized else ["-O1"]
    # Without the last option, modules would share the __shared__ arrays of like-named templates.
    flags = [*options, *map(str, (fibers(), *libraries)), "-fno-gnu-unique"]
    flags += sorted({f"-iquote{path.parent}" for path in compiler.source_files().values()})
    return _build(f'#include "shim.h"\n{text}\n{exports}', flags, compiler.headers(text))
