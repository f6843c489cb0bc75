"""From the sources in csrc/cuda to a binary for one GPU, by NVRTC.

CuPy's own compile step is not used, because it always flushes subnormal numbers to zero.
Binaries are cached in `$XDG_CACHE_HOME/pinarena`, which nothing prunes.
"""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from arena import cache as disk_cache
from arena.devices.cuda import import_nvrtc

OPTIONS = (
    "--std=c++17",
    # Without this, NVRTC 13.0 takes a generic lambda for a host function, and refuses it.
    "--device-as-default-execution-space",
    # No contraction and no fast-math: every rounding is one that the source spells out.
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
)
_INCLUDE = re.compile(r'^#\s*include "(.+)"', re.MULTILINE)


class Module(NamedTuple):
    """One .cu file, for floats of one width."""

    name: str
    bits: int
    form: str = ""
    """For a file that runs an elementwise program, the macros that forms.py has made of it."""


def modules() -> list[Module]:
    """Every module that runs no elementwise program, and so is compiled with no form."""
    files = [path for path in source_files().values() if path.suffix == ".cu"]
    names = sorted(it.stem for it in files if b"elementwise.cuh" not in headers(_text_of(it.name)))
    return [Module(name, bits) for name in names for bits in (32, 64)]


@cache
def source_files() -> dict[str, Path]:
    """The CUDA sources and their headers, by name. They are the checkout's if the package runs from
    one, and else those that the wheel installed."""
    package = Path(__file__).parent
    csrc = package.parents[2] / "csrc"
    checkout = (csrc / "cuda" / "common.cuh").is_file()
    folders = (csrc / "cuda", csrc / "kernels" / "shared") if checkout else (package / "src",)
    return {path.name: path for folder in folders for path in folder.iterdir()}


@cache
def _text_of(name: str) -> str:
    return source_files()[name].read_text("utf-8")


def headers(text: str) -> dict[bytes, bytes]:
    """Our files that a source includes, directly or not, by name, as NVRTC takes them."""
    found: dict[str, str] = {}
    unread = [text]
    while unread:
        for name in _INCLUDE.findall(unread.pop()):
            if name in source_files() and name not in found:
                found[name] = _text_of(name)
                unread.append(found[name])
    return {name.encode(): found[name].encode() for name in sorted(found)}


def source(module: Module) -> str:
    name = f"{module.name}.cu"
    return f'#define PK_REAL_BITS {module.bits}\n{module.form}#line 1 "{name}"\n{_text_of(name)}'


def binary(text: str, arch: int) -> bytes:
    """The cubin of a source for sm_`arch`, kept on disk for later processes."""
    key = disk_cache.key(text, headers(text), arch, OPTIONS, import_nvrtc().getVersion())
    return disk_cache.cached_bytes(f"{key}.cubin", lambda: compile_source(text, arch)[0])


def compile_source(text: str, arch: int) -> tuple[bytes, str]:
    """The cubin and the PTX."""
    nvrtc = import_nvrtc()
    if arch not in nvrtc.getSupportedArchs():
        known = ", ".join(f"sm_{known}" for known in nvrtc.getSupportedArchs())
        raise RuntimeError(f"this GPU is sm_{arch}, and the installed NVRTC compiles for {known}")
    included = headers(text)
    program = nvrtc.createProgram(text, "pinarena.cu", [*included.values()], [*included])
    try:
        nvrtc.compileProgram(program, (*OPTIONS, f"--gpu-architecture=sm_{arch}"))
        # CuPy takes the cubin's last byte, a zero, for the end of a string, and drops it.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getPTX(program).decode()
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC failed: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
