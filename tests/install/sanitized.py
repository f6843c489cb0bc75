"""Runs the Python tests on extension modules built with AddressSanitizer and UBSan.

The arena tells AddressSanitizer which bytes are live, so a kernel that strays from its block, or
reads a freed one, stops the run.
"""

import argparse
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from environments import HERE, PYPROJECT, ROOT, Environment, require, run, scratch_folder

SUITES = ("tests/graph", "tests/compile", "tests/loops", "tests/ops")
SUITES += ("tests/cuda/test_kernels.py", "tests/cuda/test_emulator.py")
SUITES += ("tests/cuda/test_forms.py::test_every_tile_has_the_bits_of_the_cpu",)
# The modes of stray_kernel.py, and the report that each must get. AddressSanitizer names a fault by
# the start of the access, so a 64-byte load that begins in a block and ends in poison is an
# "unknown-crash".
FAULTS = {
    "freed": "use-after-poison",
    "killed": "use-after-poison",
    "overrun": "use-after-poison|unknown-crash",
}


def runtime(name):
    path = run(os.environ.get("CC", "cc"), f"-print-file-name={name}", capture=True).strip()
    require(Path(path).is_absolute(), f"this check needs GCC with its {name}")
    return path


def sanitized_environment(scratch, build):
    """The packages with the modules of `build`, over the libraries of the running Python."""
    site = scratch / "site"
    for package in PYPROJECT["tool"]["scikit-build"]["wheel"]["packages"]:
        shutil.copytree(ROOT / package, site / package, ignore=shutil.ignore_patterns("*.so"))
    run("cmake", "--install", build, "--prefix", site, "--component", "python", capture=True)
    return Environment(
        scratch,
        "run",
        # PYTHONPATH reads no .pth file, so the editable install stays out of the way.
        PYTHONPATH=os.pathsep.join([str(site), sysconfig.get_path("purelib")]),
        # libstdc++ must be there at the start, or the first C++ exception of any library aborts.
        LD_PRELOAD=f"{runtime('libasan.so')} {runtime('libstdc++.so.6')}",
        # Python leaves memory allocated at exit, and some tests ask for more than there is.
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1",
        UBSAN_OPTIONS="print_stacktrace=1",
        PYTHONMALLOC="malloc",
    )


def check_that_faults_are_seen(environment):
    command = (environment.python, HERE / "stray_kernel.py")
    environment.call(*command, "sound")
    for fault, kinds in FAULTS.items():
        done = subprocess.run(
            (*command, fault),
            env=environment.variables,
            cwd=environment.folder,
            capture_output=True,
            text=True,
        )
        report = rf"AddressSanitizer: ({kinds}) .*\nREAD of size"
        caught = done.returncode != 0 and re.search(report, done.stderr)
        require(caught, f"a kernel's {fault} read went unseen\n{done.stderr}")
        print(f"a kernel's {fault} read is caught", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a CMake build folder with the sanitizers on")
    parser.add_argument("paths", nargs="*", default=SUITES, help="the tests to run")
    options = parser.parse_args()
    with scratch_folder() as scratch:
        environment = sanitized_environment(scratch, options.build)
        check_that_faults_are_seen(environment)
        # A report goes to file descriptor 2 as the process dies, so pytest must not hold that.
        selection = ("--capture=sys", "-m", "not (download or slow)")
        workers = ("-n", "auto", "--maxprocesses", "8")
        environment.call(*environment.pytest(options.paths, *selection, *workers))


if __name__ == "__main__":
    main()
