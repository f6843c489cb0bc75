"""An older commit as a contender: building it, and importing it in place of the working tree."""

import compileall
import os
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from itertools import product
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("arena", "graph")


def _run(*command: str | Path, folder: Path = ROOT, stdin: bytes = b"") -> bytes:
    environment = os.environ | {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "CCACHE_BASEDIR": str(folder),  # so that ccache sees the paths of any other checkout
    }
    words = list(map(str, command))
    try:
        done = subprocess.run(words, input=stdin, capture_output=True, cwd=folder, env=environment)
    except FileNotFoundError:
        raise SystemExit(f"--against needs {words[0]}, which is not installed") from None
    if done.returncode:
        output = (done.stdout + done.stderr).decode(errors="replace")
        raise SystemExit(f"`{' '.join(words)}` failed:\n{output[-4000:]}")
    return done.stdout


def build_commit(revision: str) -> Path:
    """The folder that holds a commit's packages and extension modules. It is built only once.

    CMake takes a compiler cache from CMAKE_C_COMPILER_LAUNCHER in the environment.
    """
    try:
        found = _run("git", "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except SystemExit as error:
        raise SystemExit(f"--against: cannot find the commit {revision!r}: {error}") from None
    commit = found.decode().strip()
    folder = ROOT / "build/commits" / f"{commit[:12]}-{sys.implementation.cache_tag}"
    if (stamp := folder / "built").exists():
        return folder
    print(f"building {revision} in {folder}", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    _run("tar", "-x", folder=folder, stdin=_run("git", "archive", commit, "csrc", *PACKAGES))
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "Python_EXECUTABLE": sys.executable,
        "PINARENA_PYTHON": "ON",
        "PINARENA_WERROR": os.environ.get("PINARENA_WERROR", "OFF"),
        "PINARENA_AVX512": "ON" if "avx512f" in Path("/proc/cpuinfo").read_text() else "OFF",
    }
    defines = [f"-D{name}={value}" for name, value in options.items()]
    _run("cmake", "-S", "csrc", "-B", "build/release", "-G", "Ninja", *defines, folder=folder)
    _run("cmake", "--build", "build/release", folder=folder)
    _run("cmake", "--install", "build/release", "--component=python", "--prefix=.", folder=folder)
    stamp.touch()
    return folder


def write_bytecode(*folders: Path) -> None:
    """A process that compiles its modules starts later and with more free heap than one that loads
    them, which would tilt the first step's time and memory."""
    for folder, package in product(folders, PACKAGES):
        compileall.compile_dir(folder / package, quiet=1)


class _Finder:
    """Finds our packages in one folder, ahead of the import hook of an editable install."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in PACKAGES:
            return None
        if spec := PathFinder.find_spec(name, path or [str(self._folder)]):
            return spec
        raise ModuleNotFoundError(f"No module named {name!r} in {self._folder}", name=name)


def import_from(folder: Path) -> None:
    """Makes this process take `arena` and `graph` from the folder."""
    sys.meta_path.insert(0, _Finder(folder))


def check_imported_from(folder: Path) -> None:
    """Fails if any loaded module of ours, in Python or in C, came from somewhere else."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if name.partition(".")[0] in PACKAGES else None
        if file and not Path(file).resolve().is_relative_to(folder.resolve()):
            raise SystemExit(f"{name} was imported from {file}, and not from {folder}")
