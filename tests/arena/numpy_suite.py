"""Runs NumPy's own tests on its allocator and on a poisoned arena, and compares the results.

python tests/arena/numpy_suite.py [--quick]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import numpy

QUICK = [
    "numpy._core.tests.test_numeric",
    "numpy._core.tests.test_umath",
    "numpy.fft",
]
FULL = [*QUICK, "numpy._core.tests.test_multiarray", "numpy.linalg"]


def outcomes(launcher, selection):
    """Each test's outcome by name, and the last line of stderr."""
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.xml")
        command = [sys.executable, *launcher, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        command += [
            "--rootdir",
            Path(numpy.__file__).parents[1],
            f"--junitxml={results}",
            *selection,
        ]
        # NumPy skips the tests that need more than this, on both allocators alike.
        environment = {**os.environ, "NPY_AVAILABLE_MEM": "4GB"}
        run = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True)
        if run.returncode not in (0, 1) or not results.exists():
            sys.exit(f"pytest ended with status {run.returncode}:\n{run.stdout}{run.stderr}")
        found = {}
        for case in ElementTree.parse(results).iter("testcase"):
            name = re.sub(
                r"0x[0-9a-f]{8,}", "ADDRESS", f"{case.get('classname')}.{case.get('name')}"
            )
            kinds = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
            found[name] = kinds[0] if kinds else "passed"
    return found, run.stderr.strip().rpartition("\n")[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="numeric, umath and fft only")
    quick = parser.parse_args().quick
    selection = ["-m", "not slow", "--pyargs", *QUICK] if quick else ["--pyargs", *FULL]

    launchers = [[], ["-m", "arena", "--poison", "--capacity", "6GiB"]]
    with ThreadPoolExecutor() as pool:
        (expected, _), (actual, summary) = pool.map(outcomes, launchers, [selection] * 2)
    print("NumPy's allocator:", dict(Counter(expected.values())))
    print("a poisoned arena: ", dict(Counter(actual.values())))
    print(summary)
    if not re.match(r"arena: [1-9]", summary):
        sys.exit("the tests did not allocate in the arena")

    different = [name for name in expected | actual if expected.get(name) != actual.get(name)]
    for name in different:
        print(f"{name}: {expected.get(name)} on NumPy's allocator, {actual.get(name)} on the arena")
    if different or "passed" not in actual.values():
        sys.exit(f"{len(different)} of {len(actual)} results differ")
    print("Every result is the same.")


if __name__ == "__main__":
    main()
