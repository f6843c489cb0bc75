"""Installs and tests the project on the Pythons that pyproject.toml lists.

The oldest gets the lower bound of every requirement, CMake included. The others get the newest
releases, and the newest Python builds with clang. Those two run the whole suite, and the Pythons
between them a quick part of it.
"""

import argparse
import re

from environments import (
    PYPROJECT,
    ROOT,
    Environment,
    conda_forge_python,
    copy_project,
    program,
    require,
    scratch_folder,
)

PROJECT = PYPROJECT["project"]
PYTHONS = re.findall(r"Python :: (3\.\d+)", "\n".join(PROJECT["classifiers"]))
# What leans most on the versions: the C APIs of Python and NumPy, signals, bits and weights files.
QUICK = (
    "tests/arena/test_blocks.py",
    "tests/arena/test_numpy.py",
    "tests/graph/test_graph.py",
    "tests/kernels/test_map.py",
    "tests/robustness/test_interrupts.py",
    "tests/verify/test_bits.py::test_an_isa_with_fma_gives_the_golden_hashes",
    "tests/weights/test_bad_files.py",
    "tests/weights/test_format_1.py",
    "tests/weights/test_resuming.py",
)


def lower_bounds():
    requirements = PYPROJECT["build-system"]["requires"] + PROJECT["dependencies"]
    require(all(">=" in it for it in requirements), f"each needs a lower bound: {requirements}")
    cmake = re.search(
        r"minimum_required\(VERSION (.+)\)", (ROOT / "csrc/CMakeLists.txt").read_text()
    )
    return [*(it.replace(">=", "==") for it in requirements), f"cmake=={cmake[1]}.*", "ninja"]


def check(scratch, version, quick):
    print(f"Python {version}", flush=True)
    python = conda_forge_python(scratch / "python", version)
    # Python's own CC may name its folder, and then ccache would compile all again.
    compiler = program("clang", "LLVM") if version == PYTHONS[-1] else program("gcc", "GCC")
    environment = Environment(scratch, "run", python, PINARENA_WERROR="ON", CC=compiler)
    project = f"{copy_project(scratch / 'source')}[test]"
    if version == PYTHONS[0]:
        environment.install(*lower_bounds())
        environment.install("--no-build-isolation", project, *lower_bounds())
    else:
        environment.install(project)
    environment.use()
    if quick:
        environment.call(*environment.pytest(QUICK))
    else:
        environment.call(*environment.pytest(["tests"], "-n", "auto", "--maxprocesses", "8"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", metavar="VERSION", help=f"of {', '.join(PYTHONS)}")
    parser.add_argument("--quick", action="store_true", help="the oldest and newest, in part")
    options = parser.parse_args()
    ends = (PYTHONS[0], PYTHONS[-1])
    require(
        PROJECT["requires-python"] == f">={ends[0]}", "requires-python is not the oldest listed"
    )
    for version in options.versions or (ends if options.quick else PYTHONS):
        with scratch_folder() as scratch:
            check(scratch, version, quick=options.quick or version not in ends)


if __name__ == "__main__":
    main()
