"""Builds the sdist and the wheel, checks what they hold, and installs each, and from git."""

import os
import platform
import sys
import tarfile
import zipfile
from pathlib import Path

import machine_code
from environments import (
    PYPROJECT,
    ROOT,
    Environment,
    conda_forge_python,
    copy_project,
    program,
    project_files,
    require,
    run,
    scratch_folder,
)

PACKAGES = PYPROJECT["tool"]["scikit-build"]["wheel"]["packages"]
# Sources that the build copies into a package: (from, to).
COPIED = (
    ("csrc/arena/include", "arena/include"),
    ("csrc/cuda", "graph/engines/cuda/src"),
    ("csrc/kernels/shared", "graph/engines/cuda/src"),
)
OLDEST_CPU = "Nehalem"  # no AVX, and the oldest on which NumPy's wheels start


def expected_in_wheel():
    """All that the packages hold in the tree, and a compiled module for each stub."""
    suffix = (
        f".cpython-{sys.version_info[0]}{sys.version_info[1]}-{platform.machine()}-linux-gnu.so"
    )
    expected = {"arena/lib/libpinarena.a", "arena/lib/libpinarena_core.so"}
    expected.add("graph/engines/library.wgsl")
    expected |= {f"{package}/py.typed" for package in PACKAGES}
    for path in map(Path, project_files()):
        if path.parts[0] in PACKAGES:
            expected.add(str(path))
            if path.suffix == ".pyi":
                expected.add(str(path.with_suffix(suffix)))
        for source, target in COPIED:
            if path.is_relative_to(source) and path.name != "CMakeLists.txt":
                expected.add(str(target / path.relative_to(source)))
    return expected


def require_same(what, found, expected):
    require(
        found == expected,
        f"{what} lacks {sorted(expected - found)} and should not have {sorted(found - expected)}",
    )
    print(f"{what} holds the {len(found)} files that it should", flush=True)


def check_sdist(sdist):
    with tarfile.open(sdist) as archive:
        names = {entry.name.partition("/")[2] for entry in archive if entry.isfile()}
    require_same(sdist.name, names, project_files() | {"PKG-INFO"})


def check_wheel(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    metadata = {name for name in names if name.partition("/")[0].endswith(".dist-info")}
    require(any(name.endswith("/licenses/LICENSE") for name in metadata), "no licence in the wheel")
    require_same(wheel.name, names - metadata, expected_in_wheel())


def build(scratch):
    """The sdist of the checkout as it lies, litter and all, and the wheel of that sdist."""
    variables = os.environ | {"CCACHE_BASEDIR": str(scratch)}
    command = (sys.executable, "-m", "build", "--quiet", "--outdir", scratch)
    run(*command, "--sdist", ROOT, capture=True, env=variables)
    (sdist,) = scratch.glob("*.tar.gz")
    check_sdist(sdist)
    run("tar", "-xzf", sdist, "-C", scratch)
    unpacked = scratch / sdist.name.removesuffix(".tar.gz")
    run(*command, "--wheel", unpacked, capture=True, env=variables)
    (wheel,) = scratch.glob("*.whl")
    check_wheel(wheel)
    if platform.machine() == "x86_64":
        machine_code.check_x86_64(unpacked / "build")
    return sdist, wheel


def repository(scratch):
    """The URL of a repository of the working tree, so that uncommitted changes count."""
    folder = copy_project(scratch / "repository")
    git = ("git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (("init", "-q"), ("add", "."), ("commit", "-qm", "Snapshot")):
        run(*git, *command, cwd=folder)
    return f"git+{folder.as_uri()}"


def install_and_use(scratch, name, requirement):
    print(f"pip install {requirement}", flush=True)
    environment = Environment(scratch, name)
    environment.install(requirement)
    environment.use()
    script = environment.folder / "too_big.py"
    script.write_text(
        "import numpy\ntry: numpy.ones(10**6)\nexcept MemoryError: print('refused')\n"
    )
    printed = environment.call(
        environment.python, "-m", "arena", "--capacity", "4M", script, capture=True
    )
    require(printed == "refused\n", "python -m arena did not hold a program to its cap")
    return environment


def embed(environment):
    """Builds a C program against the installed header and library, and runs it."""
    ask = "import arena; print(arena.get_include()); print(arena.get_library())"
    include, library = environment.call(environment.python, "-c", ask, capture=True).splitlines()
    source, compiler = ROOT / "examples/embed/steps.c", program("cc", "a C compiler")
    environment.call(compiler, source, "-I", include, library, "-pthread", "-o", "steps")
    environment.call("./steps")


def use_on_oldest_cpu(scratch, wheel):
    """NumPy has the reference BLAS here. Where OPENBLAS_CORETYPE is set for the real CPU, OpenBLAS
    would run that CPU's instructions in the emulator, and `import numpy` would crash."""
    print(f"the wheel on an emulated {OLDEST_CPU}", flush=True)
    emulator = (program("qemu-x86_64", "qemu-user"), "-cpu", OLDEST_CPU)
    version = "{}.{}".format(*sys.version_info)
    python = conda_forge_python(scratch / "python", version, "numpy>=2", "libblas=*=*netlib")
    environment = Environment(scratch, "emulated", python, inherit=True)
    environment.install(wheel)
    require(environment.use(*emulator) == "generic", "the emulated CPU has AVX2")


def main():
    with scratch_folder() as scratch:
        sdist, wheel = build(scratch)
        embed(install_and_use(scratch, "wheel", wheel))
        if platform.machine() == "x86_64":
            use_on_oldest_cpu(scratch, wheel)
        install_and_use(scratch, "sdist", sdist)
        install_and_use(scratch, "git", repository(scratch))


if __name__ == "__main__":
    main()
