"""Leaves the sdist, and a manylinux wheel for this Python, in dist/. `make wheel` runs it."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DIST, WORK = ROOT / "dist", ROOT / "build/wheel"
GLIBC = "2.28"  # the oldest that the wheels of NumPy and PyTorch serve
SYSROOT = ROOT / f"build/sysroot-{GLIBC}"
# Variables that would put this machine's CPU, a sanitizer or -Werror into a release.
FLAGS = ("CFLAGS", "CPPFLAGS", "LDFLAGS", "CMAKE_ARGS", "PINARENA_WERROR", "SKBUILD_")


def run(*command: str | Path, **variables: str) -> str:
    inherited = {name: it for name, it in os.environ.items() if not name.startswith(FLAGS)}
    done = subprocess.run(command, env=inherited | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}error: `{' '.join(map(str, command))}` failed")
    return done.stdout


def old_glibc() -> Path | None:
    """The root of conda-forge's copy of it, which is fetched once. None without micromamba."""
    machine = platform.machine()
    root = SYSROOT / f"{machine}-conda-linux-gnu/sysroot"
    if not (stamp := SYSROOT / "complete").exists():
        if not shutil.which("micromamba"):
            return None
        shutil.rmtree(SYSROOT, ignore_errors=True)
        package = f"sysroot_linux-{'64' if machine == 'x86_64' else machine}={GLIBC}"
        options = ("--quiet", "--yes", "--override-channels", "--channel", "conda-forge")
        run("micromamba", "create", *options, "--prefix", SYSROOT, package)
        stamp.touch()
    return root


def link_flags(root: Path) -> str:
    """The linker chooses each symbol's version, so only it needs the old glibc, and the machine
    code is that of any other build. Debian's GCC would search its own folders before a sysroot."""
    libraries = root / "usr/lib64"
    return f'"--sysroot={root}" "-B{libraries}" "-L{libraries}"'


def check_symbols(module: Path) -> None:
    """A function that the old glibc lacks is left with no version, and auditwheel overlooks it."""
    lines = run("nm", "--dynamic", "--undefined-only", module).splitlines()
    needed = [name for kind, name in map(str.split, lines) if kind == "U" and "@" not in name]
    if lacking := [name for name in needed if not name.startswith(("Py", "_Py", "pa_"))]:
        sys.exit(f"error: {module.name} needs {', '.join(lacking)}, which glibc {GLIBC} lacks")


def main() -> None:
    for folder in (DIST, WORK):
        shutil.rmtree(folder, ignore_errors=True)
    if root := old_glibc():
        variables = {"LDFLAGS": link_flags(root)}
        tag = f"manylinux_{GLIBC.replace('.', '_')}_{platform.machine()}"
        policy = ["--only-plat", "--plat", tag]
    else:
        print(
            "micromamba is not on PATH, so the wheel is linked with this machine's glibc and not "
            f"with {GLIBC}. Its tag will name the oldest glibc that it serves.",
            flush=True,
        )
        variables, policy = {}, []

    # The wheel is built from the sdist, which has no build folder with options of an earlier run.
    build = (sys.executable, "-m", "build", "--no-isolation", "--outdir", WORK)
    run(*build, "--sdist", ROOT)
    (sdist,) = WORK.glob("*.tar.gz")
    run("tar", "-xzf", sdist, "-C", WORK)
    source = WORK / sdist.name.removesuffix(".tar.gz")
    print(f"compiling {source.name} for every instruction set", flush=True)
    run(*build, "--wheel", source, **variables)
    for module in source.glob("build/**/*.so") if root else ():
        check_symbols(module)
    (wheel,) = WORK.glob("*.whl")
    run(sys.executable, "-m", "auditwheel", "repair", *policy, "--wheel-dir", DIST, wheel)
    shutil.move(sdist, DIST)
    print(*(path.relative_to(ROOT) for path in sorted(DIST.iterdir())), sep="\n")


if __name__ == "__main__":
    main()
