"""python -m arena."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import arena

SURROUNDINGS = """
import sys
print(sys.argv, sys.path[0], __name__, __file__, sys.modules["__main__"].__dict__ is globals())
sys.exit(3)
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments, script=""):
        (tmp_path / "folder").mkdir(exist_ok=True)
        (tmp_path / "folder/script.py").write_text(script)
        environment = {**os.environ, "PYTHONPATH": str(Path(arena.__file__).parents[1])}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60
        )

    return run


@pytest.mark.parametrize("program", [["folder/script.py"], ["-m", "folder.script"]])
def test_the_program_sees_what_python_would_show_it(python, program):
    command = [*program, "--poison", "-m", "a b", "--", "-h"]
    plain = python(*command, script=SURROUNDINGS)
    on_arena = python("-m", "arena", "--capacity", "1M", *command, script=SURROUNDINGS)
    assert (on_arena.stdout, on_arena.returncode) == (plain.stdout, 3)
    assert "arena: 0 allocations, high water 0 B of 1.0 MiB" in on_arena.stderr


def test_threads_and_exit_handlers_are_on_the_arena(python):
    script = """
import atexit, threading, numpy as np
from concurrent.futures import ThreadPoolExecutor
def show(): print(np.empty(1)[0], flush=True)
class Worker(threading.Thread):
    def run(self):
        threading.main_thread().join()
        show()
ThreadPoolExecutor().submit(show).result()
Worker().start()
atexit.register(show)
"""
    result = python("-m", "arena", "--poison", "folder/script.py", script=script)
    assert result.stdout.split() == ["nan"] * 3
    assert "arena: 3 allocations" in result.stderr


def test_past_the_cap_the_program_fails_with_the_holders(python):
    script = "import numpy as np; x = np.ones(100_000); x + x"
    result = python("-m", "arena", "--capacity", "1 MiB", "folder/script.py", script=script)
    assert result.returncode == 1
    assert "ArenaExhausted" in result.stderr and "Top holders" in result.stderr


def test_an_interrupt_keeps_its_exit_status(python):
    result = python("-m", "arena", "folder/script.py", script="raise KeyboardInterrupt")
    assert result.returncode == -signal.SIGINT


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a script"),
        (["missing.py"], "missing.py"),
        (["--capacity", "lots", "folder/script.py"], "'lots'"),
    ],
)
def test_bad_arguments(python, arguments, cause):
    result = python("-m", "arena", *arguments)
    assert result.returncode == 2 and cause in result.stderr and "Traceback" not in result.stderr
