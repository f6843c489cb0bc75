"""Checks what the sdist and the wheel of `make wheel` hold, and installs each, and from git."""

import platform
import re
import sys
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path

import machine_code
from environments import (
    HERE,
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
from packaging.requirements import Requirement

PACKAGES = PYPROJECT["tool"]["scikit-build"]["wheel"]["packages"]
# Sources that the build copies into a package: (from, to).
COPIED = (
    ("csrc/arena/include", "arena/include"),
    ("csrc/cuda", "graph/engines/cuda/src"),
    ("csrc/kernels/shared", "graph/engines/cuda/src"),
)
GLIBC = "2.28"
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
    info = {name for name in names if name.partition("/")[0].endswith(".dist-info")}
    require(any(name.endswith("/licenses/LICENSE") for name in info), "no licence in the wheel")
    require_same(wheel.name, names - info, expected_in_wheel())


def check_binaries(wheel, scratch):
    """They name no folder of the build, and look for libraries only in the wheel."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder := scratch / "unpacked")
    for path in (*folder.rglob("*.so"), *folder.rglob("*.a")):
        require(bytes(ROOT) not in path.read_bytes(), f"{path.name} holds the path {ROOT}")
        dynamic = run(program("readelf", "binutils"), "--dynamic", path, capture=True)
        paths = re.findall(r"\((?:RPATH|RUNPATH)\).*\[(.*)\]", dynamic)
        require(paths in ([], ["$ORIGIN/lib"]), f"{path.name} looks for libraries in {paths}")
    report = run(sys.executable, "-m", "auditwheel", "show", wheel, capture=True)
    require('platform tag: "manylinux_' in " ".join(report.split()), report)


def check_dist(scratch):
    """The sdist and the wheel that `make wheel` left."""
    release = "{name}-{version}".format(**PYPROJECT["project"])
    python, machine = "cp{}{}".format(*sys.version_info), platform.machine()
    sdist = ROOT / f"dist/{release}.tar.gz"
    wheel = (
        ROOT / f"dist/{release}-{python}-{python}-manylinux_{GLIBC.replace('.', '_')}_{machine}.whl"
    )
    require_same("dist/", set(ROOT.glob("dist/*")), {sdist, wheel})
    check_sdist(sdist)
    check_wheel(wheel)
    check_binaries(wheel, scratch)
    if machine == "x86_64":
        machine_code.check_x86_64(ROOT / "build/wheel" / release / "build")
    return sdist, wheel


def repository(scratch):
    """The URL of a repository of the working tree, so that uncommitted changes count."""
    folder = copy_project(scratch / "repository")
    git = ("git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (("init", "-q"), ("add", "."), ("commit", "-qm", "Snapshot")):
        run(*git, *command, cwd=folder)
    return f"git+{folder.as_uri()}"


def install_and_use(environment, *arguments):
    print("pip install", *arguments, flush=True)
    environment.install(*arguments)
    environment.use()
    script = environment.folder / "too_big.py"
    script.write_text(
        "import numpy\ntry: numpy.ones(10**6)\nexcept MemoryError: print('refused')\n"
    )
    printed = environment.call(
        environment.python, "-m", "arena", "--capacity", "4M", script, capture=True
    )
    require(printed == "refused\n", "python -m arena did not hold a program to its cap")


def link_distribution(name, site):
    """Puts an installed distribution and all that it requires in `site`, unless they are there."""
    if any(metadata.distributions(name=name, path=[str(site)])):
        return
    distribution = metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (site / top).exists():  # NVIDIA's libraries share a folder
            (site / top).symlink_to(distribution.locate_file(top))
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            link_distribution(requirement.name, site)


def use_without_compiler(scratch, wheel):
    environment = Environment(scratch, "wheel", XDG_CACHE_HOME=str(scratch / "cache"))
    usual = environment.variables
    environment.variables = {name: it for name, it in usual.items() if name not in ("CC", "CXX")}
    environment.variables["PATH"] = str(environment.python.parent)
    install_and_use(environment, "--only-binary", ":all:", wheel)
    link_distribution("torch", *environment.prefix.glob("lib/*/site-packages"))
    environment.call(environment.python, HERE / "without_compiler.py")
    environment.variables = usual
    return environment


def embed(environment):
    """Builds a C program against the installed header and library, and runs it."""
    ask = "import arena; print(arena.get_include()); print(arena.get_library())"
    include, library = environment.call(environment.python, "-c", ask, capture=True).splitlines()
    source, compiler = ROOT / "examples/embed/steps.c", program("cc", "a C compiler")
    environment.call(compiler, source, "-I", include, library, "-pthread", "-o", "steps")
    environment.call("./steps")


def use_on_oldest_system(scratch, wheel):
    """The oldest CPU and glibc, with the lower bound of each dependency. The Python is
    conda-forge's, which runs on that glibc. NumPy has the reference BLAS: where OPENBLAS_CORETYPE
    is set for the real CPU, OpenBLAS would run that CPU's instructions in the emulator."""
    print(f"the wheel on an emulated {OLDEST_CPU}, with glibc {GLIBC}", flush=True)
    (libraries,) = ROOT.glob(f"build/sysroot-{GLIBC}/*/sysroot/lib64")
    launcher = (program("qemu-x86_64", "qemu-user"), "-cpu", OLDEST_CPU)
    launcher += (libraries / "ld-linux-x86-64.so.2", "--library-path", libraries)
    version = "{}.{}".format(*sys.version_info)
    # Only the oldest Python has binaries of the oldest dependencies.
    is_oldest = PYPROJECT["project"]["requires-python"] == f">={version}"
    bounds = [it.replace(">=", "==") for it in PYPROJECT["project"]["dependencies"] if is_oldest]
    numpy = "numpy==2.0.0" if is_oldest else "numpy>=2"
    python = conda_forge_python(scratch / "python", version, numpy, "libblas=*=*netlib")
    environment = Environment(scratch, "emulated", python, inherit=True)
    environment.install("--only-binary", ":all:", wheel, *bounds)
    printed = environment.use(*launcher)
    require(f"glibc {GLIBC}," in printed, "it ran on another glibc")
    require(printed.endswith(" generic\n"), "the emulated CPU has AVX2")


def main():
    with scratch_folder() as scratch:
        sdist, wheel = check_dist(scratch)
        embed(use_without_compiler(scratch, wheel))
        if platform.machine() == "x86_64":
            use_on_oldest_system(scratch, wheel)
        install_and_use(Environment(scratch, "sdist"), sdist)
        install_and_use(Environment(scratch, "git"), repository(scratch))


if __name__ == "__main__":
    main()
