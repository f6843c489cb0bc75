"""An arena as the allocator of PyTorch's CPU tensors. PyTorch is imported only when used."""

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from arena import cache
from arena._ffi import ffi, lib
from arena._shim import TORCH_MALLOC, UPDATE_ROUTE, Heap, set_torch_heap
from arena.adapters import scopes

_SOURCE = Path(__file__).with_name("torch_allocator.cpp")
_CORE_FUNCTIONS = ("pa_mfree", "pa_release", "pa_is_closed")


def route(heap: Heap) -> Callable[[], object]:
    """Sends this context's CPU tensors to `heap`, once the allocator is loaded. The result
    undoes that."""
    return scopes.enter("torch", heap, _swap, heap)


def _swap(heap: Heap | None) -> Heap | None:
    previous = set_torch_heap(heap)
    if _is_loaded():
        load_allocator().pinarena_refresh()
    return previous


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def storage_address(tensor: Any) -> int | None:
    """Where a tensor's own allocation starts; None for memory that it only borrows."""
    try:
        storage = tensor.untyped_storage()
        return storage.data_ptr() if _allocator_owns(storage) else None
    except RuntimeError:  # sparse and other tensors with no storage
        return None


def _allocator_owns(storage: Any) -> bool:
    return _is_loaded() and load_allocator().pinarena_allocated(storage._cdata)


def _is_loaded() -> bool:
    return load_allocator.cache_info().currsize > 0


@functools.cache
def load_allocator() -> ctypes.PyDLL:
    """Makes it PyTorch's CPU allocator, or raises a RuntimeError that says why it cannot."""
    try:
        import torch
    except ImportError as error:
        raise RuntimeError("use('torch') needs PyTorch: pip install 'pinarena[torch]'") from error
    path = compile_allocator(torch)
    try:
        library = ctypes.PyDLL(str(path))
    except OSError as error:
        raise RuntimeError(
            f"use('torch') cannot load its allocator ({error}). Delete {path} to have it compiled "
            "again, or set XDG_CACHE_HOME to a folder from which libraries may be loaded."
        ) from None
    library.pinarena_install.argtypes = [ctypes.c_void_p] * 5
    library.pinarena_install.restype = ctypes.c_bool
    library.pinarena_allocated.argtypes = [ctypes.c_void_p]
    library.pinarena_allocated.restype = ctypes.c_bool
    if not library.pinarena_install(UPDATE_ROUTE, TORCH_MALLOC, *map(_address_of, _CORE_FUNCTIONS)):
        raise RuntimeError("use('torch'): another library has replaced PyTorch's CPU allocator")
    return library


def _address_of(function: str) -> int:
    return int(ffi.cast("uintptr_t", ffi.addressof(lib, function)))


def compile_allocator(torch: Any) -> Path:
    """The allocator as a shared library for this PyTorch, from the cache if it is there."""
    root = Path(torch.__file__).parent
    # In conda's builds `lib` holds links into the environment, and the headers are there too.
    prefix = (root / "lib" / "libc10.so").resolve().parents[1]
    flags = [
        *("-std=c++20", "-O2", "-shared", "-fPIC"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{root / 'include'}", f"-I{prefix / 'include'}"),
        *(f"-L{root / 'lib'}", "-lc10", f"-Wl,-rpath,{root / 'lib'}"),
    ]
    # Machines of two architectures may share one home folder.
    versions = torch.__version__, torch.version.git_version, platform.machine()
    key = cache.key(_SOURCE.read_text(), flags, versions)
    compiler = shlex.split(os.environ.get("CXX") or "c++")

    def build(target: Path) -> None:
        command = [*compiler, str(_SOURCE), "-o", str(target), *flags]
        subprocess.run(command, check=True, capture_output=True, text=True)

    try:
        return cache.cached_file(f"torch_allocator_{key}.so", build)
    except (OSError, subprocess.CalledProcessError) as error:
        detail = getattr(error, "stderr", None) or str(error)
        raise RuntimeError(
            "use('torch'), track and python -m arena need an allocator that is compiled once for "
            f"PyTorch {torch.__version__}, and that failed. It needs a C++20 compiler (tried "
            f"{shlex.join(compiler)}; install g++, or set CXX to choose another) and a writable "
            f"{cache.folder()} (set XDG_CACHE_HOME to move it).\n{detail[-2000:]}"
        ) from None
