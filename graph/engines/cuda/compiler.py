"""From the sources in csrc/cuda to a binary for one GPU, by NVRTC.

CuPy's own compile step is not used, because it always flushes subnormal numbers to zero.
"""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

# No contraction and no fast-math: every rounding is one that the source spells out.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_GUARD = re.compile(r"^#ifndef (\w+)\n#define \1$", re.MULTILINE)


class Module(NamedTuple):
    """One .cu file, for floats of one width."""

    name: str
    bits: int


def modules() -> list[Module]:
    names = sorted(path.stem for path in source_files().values() if path.suffix == ".cu")
    return [Module(name, bits) for name in names for bits in (32, 64)]


@cache
def source_files() -> dict[str, Path]:
    """By name: from the checkout if the package runs from one, else as the wheel installed them."""
    package = Path(__file__).parent
    csrc = package.parents[2] / "csrc"
    checkout = (csrc / "cuda" / "common.cuh").is_file()
    folders = (csrc / "cuda", csrc / "kernels" / "shared") if checkout else (package / "src",)
    return {path.name: path for folder in folders for path in folder.iterdir()}


def source(module: Module) -> str:
    """A module as one text, with its headers joined in."""
    joined: set[str] = set()

    def expand(name: str) -> str:
        text = source_files()[name].read_text(encoding="utf-8")
        if name in joined and _GUARD.search(text):
            return ""
        joined.add(name)

        def included(match: re.Match[str]) -> str:
            next_line = text.count("\n", 0, match.start()) + 2
            return f'{expand(match[1])}\n#line {next_line} "{name}"'

        return f'#line 1 "{name}"\n{_INCLUDE.sub(included, text)}'

    return f"#define PK_REAL_BITS {module.bits}\n{expand(f'{module.name}.cu')}"


def binary(text: str, arch: int) -> bytes:
    """The cubin of a source for sm_`arch`, kept on disk for later processes."""
    key = hashlib.sha256(repr((text, arch, OPTIONS, _nvrtc().getVersion())).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "pinarena"
    path = folder / f"{key}.cubin"
    with suppress(OSError):
        kept = path.read_bytes()
        if hashlib.sha256(kept[32:]).digest() == kept[:32]:  # the driver trusts what it is given
            return kept[32:]
    cubin, _ = compile_source(text, arch)
    with suppress(OSError):  # with nowhere to write, each process compiles for itself
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(cubin).digest() + cubin)
        os.replace(file.name, path)
    return cubin


def compile_source(text: str, arch: int) -> tuple[bytes, str]:
    """The cubin and the PTX."""
    nvrtc = _nvrtc()
    if arch not in nvrtc.getSupportedArchs():
        known = ", ".join(f"sm_{known}" for known in nvrtc.getSupportedArchs())
        raise RuntimeError(f"this GPU is sm_{arch}, and the installed NVRTC compiles for {known}")
    program = nvrtc.createProgram(text, "pinarena.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*OPTIONS, f"--gpu-architecture=sm_{arch}"))
        # CuPy takes the cubin's last byte, a zero, for the end of a string, and drops it.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getPTX(program).decode()
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC failed: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def _nvrtc() -> Any:
    try:
        from cupy_backends.cuda.libs import nvrtc

        nvrtc.getVersion()  # the library is loaded at its first call
    except (ImportError, RuntimeError, OSError) as error:
        raise RuntimeError(
            f"the cuda engine needs CuPy and NVRTC ({error}): pip install 'pinarena[cuda]'"
        ) from error
    return nvrtc
