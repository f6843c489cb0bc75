"""Runs Python in a process of its own, where it can import the examples and these helpers."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*args, launcher=(), timeout=300, cwd=None, **environment):
    paths = [ROOT / "tests", ROOT / "examples", *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))} | environment
    command = [*launcher, sys.executable, *map(str, args)]
    return subprocess.run(
        command, env=env, cwd=cwd, capture_output=True, text=True, timeout=timeout
    )


def output_of(*args, **options):
    done = python(*args, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def mpiexec(ranks):
    return [str(Path(sys.executable).with_name("mpiexec")), "-n", str(ranks)]
