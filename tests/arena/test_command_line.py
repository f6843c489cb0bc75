"""python -m arena."""

import os
import re
import signal
from pathlib import Path

import pytest
from support.lines import site

import arena

SURROUNDINGS = """
import sys
print(sys.argv, sys.path[0], __name__, __file__, sys.modules["__main__"].__dict__ is globals())
sys.exit(3)
"""


@pytest.mark.parametrize("program", [["folder/script.py"], ["folder"], ["-m", "folder.script"]])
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
    assert result.stderr.splitlines()[-1].startswith("arena: 3 allocations")


def test_past_the_cap_the_program_fails_with_the_holders(python):
    script = "import numpy as np; x = np.ones(100_000); x + x"
    result = python("-m", "arena", "--capacity", "1 MiB", "folder/script.py", script=script)
    assert result.returncode == 1
    assert "ArenaExhausted" in result.stderr and "Top holders" in result.stderr
    assert "refused 1 request. --trace names the lines" in result.stderr


def test_an_interrupt_keeps_its_exit_status(python):
    result = python("-m", "arena", "folder/script.py", script="raise KeyboardInterrupt")
    assert result.returncode == -signal.SIGINT


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a script"),
        (["missing.py"], "missing.py"),
        (["--capacity", "lots", "folder/script.py"], "'lots'"),
        (["--report", "out.html", "--max-events", "0", "folder/script.py"], "at least 1"),
    ],
)
def test_bad_arguments(python, arguments, cause):
    result = python("-m", "arena", *arguments)
    assert result.returncode == 2 and cause in result.stderr and "Traceback" not in result.stderr
    assert "allocations" not in result.stderr


def test_the_help_and_the_summary_say_what_is_covered(python, run_script):
    script = "import sys; print(*{'torch', 'multiprocessing'} & set(sys.modules))"
    result = run_script(script, "--capacity", "1M", "--max-events", "5")
    assert not result.stdout.strip() and "does nothing without --report" in result.stderr
    assert "Covered: NumPy's arrays, in the Python threads of the main process." in result.stderr
    for text in (result.stderr, " ".join(python("-m", "arena", "--help").stdout.split())):
        assert "Each process has its own cap" in text and "Not seen: Python objects" in text


# ---- Lines ----

LEAK = """
import threading, numpy as np
kept = np.ones(1 << 10)
def main():
    history = [np.ones(1 << 17) for _ in range(3)]
    thread = threading.Thread(target=np.ones, args=(1 << 18,))
    thread.start()
    thread.join()
main()
"""


@pytest.mark.parametrize("program", [["folder/script.py"], ["-m", "folder.script"]])
def test_trace_names_the_lines_at_exit_and_at_the_peak(python, program):
    errors = python("-m", "arena", "--trace", *program, script=LEAK).stderr
    at_exit, at_peak = errors.split("holders at exit")[1].split("holders at the peak")
    assert re.findall(r"(\S+ .iB) +(\d+) +(\S+)", at_exit) == [("8.0 KiB", "1", site(LEAK, "kept"))]
    assert re.search(rf"3.0 MiB +3 +{site(LEAK, 'history')}\n", at_peak)
    assert re.search(rf"2.0 MiB +\d +{site(LEAK, 'thread.start')}\n", at_peak)


def test_an_installed_module_that_is_the_program_counts_as_the_users(python, tmp_path):
    installed = tmp_path / "site-packages"
    installed.mkdir()
    (installed / "tool.py").write_text("import numpy as np\nx = np.ones(9)")
    paths = os.pathsep.join(map(str, [Path(arena.__file__).parents[1], installed]))
    errors = python("-m", "arena", "--trace", "-m", "tool", PYTHONPATH=paths).stderr
    assert "1  site-packages/tool.py:2" in errors


def test_a_threads_refusal_names_the_lines(run_script):
    errors = run_script(LEAK, "--trace", "--capacity", "4MiB").stderr
    holder = f"3.0 MiB  unlabelled adopted blocks from {site(LEAK, 'history')}"
    assert holder in errors.split("ArenaExhausted: cannot allocate 2.0 MiB")[1]


def test_a_spawned_workers_library_call_names_the_line_that_started_it(run_script, tmp_path):
    script = """
import multiprocessing, numpy as np
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=np.ones, args=[1000]).start()
"""
    assert "wrote the workers to out-2.html" in run_script(script, "--report", "out.html").stderr
    page = (tmp_path / "out-2.html").read_text()
    assert site(script, ".start()") in page and "string>:1" not in page


@pytest.mark.parametrize("leaks", [True, False])
def test_a_leak_is_told_from_larger_state_and_temporaries(run_script, leaks):
    script = f"""
import numpy as np
state, history, losses = [np.ones(1 << 18) for _ in range(20)], [], []
for step in range(20):
    hidden = np.ones(1 << 16)
    history.append(hidden[:1] if {leaks} else None)
    losses.append(np.ones(1))
    np.ones(1 << 21) + np.ones(1 << 21)
"""
    named = re.findall(
        r"likely leak: at the peak, (\S+) held (.*iB)", run_script(script, "--trace").stderr
    )
    assert named == [(site(script, "hidden ="), "10.0 MiB")] * leaks
