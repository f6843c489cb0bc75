"""python -m arena."""

import json
import os
import re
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
    def run(*arguments, script="", **variables):
        (tmp_path / "folder").mkdir(exist_ok=True)
        (tmp_path / "folder/script.py").write_text(script)
        (tmp_path / "folder/__main__.py").write_text(script)
        (tmp_path / "tmp").mkdir(exist_ok=True)
        paths = {"PYTHONPATH": Path(arena.__file__).parents[1], "TMPDIR": tmp_path / "tmp"}
        environment = os.environ | paths | variables
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60
        )

    yield run
    assert not list(tmp_path.glob("tmp/pinarena*"))


@pytest.fixture
def launch(python):
    """Runs a script on the arena, with these options."""
    return lambda script, *options, **variables: python(
        "-m", "arena", *options, "folder/script.py", script=script, **variables
    )


def site(script, text):
    """The line of the script that has this text, as a summary names it."""
    (number,) = (n for n, line in enumerate(script.splitlines(), 1) if text in line)
    return f"folder/script.py:{number}"


def pages_in(folder):
    return {path.name: path.read_text() for path in folder.glob("out*.html")}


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
    assert "arena: 3 allocations" in result.stderr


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


def test_the_help_and_the_summary_say_what_is_covered(python, launch):
    script = "import sys; print(*{'torch', 'multiprocessing'} & set(sys.modules))"
    result = launch(script, "--capacity", "1M", "--max-events", "5")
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


def test_a_threads_refusal_names_the_lines(launch):
    errors = launch(LEAK, "--trace", "--capacity", "4MiB").stderr
    holder = f"3.0 MiB  unlabelled adopted blocks from {site(LEAK, 'history')}"
    assert holder in errors.split("ArenaExhausted: cannot allocate 2.0 MiB")[1]


def test_a_spawned_workers_library_call_names_the_line_that_started_it(launch, tmp_path):
    script = """
import multiprocessing, numpy as np
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=np.ones, args=[1000]).start()
"""
    assert "wrote the workers to out-2.html" in launch(script, "--report", "out.html").stderr
    page = pages_in(tmp_path)["out-2.html"]
    assert site(script, ".start()") in page and "string>:1" not in page


# ---- Workers ----

WORKERS = """
import multiprocessing, os, signal, sys, numpy as np
from concurrent.futures import ProcessPoolExecutor
context = multiprocessing.get_context(sys.argv[1])
at_import = np.empty(1)
def take(mebibytes):
    return bool(np.isnan(np.empty(mebibytes << 17)[0] + at_import[0]))
def take_and_die(mebibytes):
    take(mebibytes)
    os.kill(os.getpid(), signal.SIGKILL)
def run(target, *arguments):
    process = context.Process(target=target, args=arguments)
    process.start()
    process.join()
if __name__ == "__main__":
    with context.Pool(1) as pool, ProcessPoolExecutor(1, context) as executor:
        print(pool.apply(take, (5,)), executor.submit(take, 6).result())
        print(type(executor.submit(take, 9).exception()).__name__)
        try:
            pool.apply(take, (9,))
        except MemoryError as error:
            print(type(error).__name__)
    run(run, take_and_die, 7)
    run(take, 10)
"""


@pytest.mark.parametrize(
    "method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.slow)]
)
def test_each_worker_has_its_own_cap_and_its_peak_is_listed(python, method):
    options = ["--capacity", "8MiB", "--poison"]
    result = python("-m", "arena", *options, "folder/script.py", method, script=WORKERS)
    assert result.stdout.split() == ["True", "True", "ArenaExhausted", "ArenaExhausted"]
    assert "ArenaExhausted: cannot allocate 10.0 MiB" in result.stderr
    assert "of the main process and 5 workers" in result.stderr
    assert re.search(r"peaks: 7.0 MiB .*, 6.0 MiB .*, 5.0 MiB .* and 1 more", result.stderr)
    assert "refused requests in 3 workers" in result.stderr


@pytest.mark.slow
def test_joblibs_workers(launch):
    pytest.importorskip("joblib")
    script = """
import joblib, numpy as np
joblib.Parallel(2)([joblib.delayed(np.ones)(1 << 20)])
"""
    errors = launch(script, "--capacity", "1MiB").stderr
    assert "ArenaExhausted: cannot allocate 8.0 MiB" in errors and "in 1 worker," in errors


FORKS = """
import os, sys, numpy as np
inherited = np.empty(1 << 17)
for n in range(1, 21):
    if not os.fork():
        np.empty(n << 17)
        (sys.exit if n % 2 else os._exit)(0)
    os.wait()
"""


def test_many_workers_get_one_line_and_a_few_pages_that_link_to_each_other(launch, tmp_path):
    errors = launch(FORKS, "--report", "out.html").stderr
    assert errors.count(" allocations, ") == 1 and "no page for 12 workers" in errors
    assert re.search(r"peaks: 21.0 MiB .* and 16 more of at most 17.0 MiB", errors)
    pages = pages_in(tmp_path)
    assert len(pages) == 9
    for name, page in pages.items():
        assert {other for other in pages if json.dumps(other) in page} == set(pages) - {name}
        assert "Not seen: " in page and (site(FORKS, "n << 17") in page) == (name != "out.html")


# ---- SIGTERM ----

TERMINATED = """
import ctypes, os, signal, sys, threading, numpy as np, arena
x = np.ones(1000)
arena.Arena().alloc(64)
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
{}
threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGTERM)).start()
{}
"""
REDELIVER = "lambda *_: (signal.signal(15, signal.SIG_DFL), os.kill(os.getpid(), 15))"


@pytest.mark.parametrize(
    ("handler", "wait", "status"),
    [
        # The second call never returns to Python, whatever the signal.
        ("", "m = bytes(64); [ctypes.CDLL(None).pthread_mutex_lock(m) for _ in 'ab']", -15),
        ("signal.signal(15, lambda *_: sys.exit(7))", "threading.Event().wait(30)", 7),
        (f"signal.signal(15, {REDELIVER})", "threading.Event().wait(30)", -15),
    ],
    ids=["stuck in C", "own handler", "own handler that passes it on"],
)
def test_sigterm_writes_the_pages_and_keeps_its_status(launch, tmp_path, handler, wait, status):
    result = launch(TERMINATED.format(handler, wait), "--report", "out.html")
    assert result.returncode == status and "holders at exit" in result.stderr
    pages = pages_in(tmp_path)
    assert '"out-2.html"' in pages["out.html"] and '"out.html"' in pages["out-2.html"]


def test_workers_that_are_ended_by_sigterm_die_of_it_and_get_pages(launch, tmp_path):
    script = """
import multiprocessing, time, numpy as np
def work(ready):
    x = np.ones(1000)
    ready.set()
    time.sleep(30)
if __name__ == "__main__":
    for method in ["fork"] * 20 + ["spawn"]:
        context = multiprocessing.get_context(method)
        ready = context.Event()
        target, arguments = (work, [ready]) if method == "spawn" else (time.sleep, [30])
        process = context.Process(target=target, args=arguments)
        process.start()
        method == "fork" or ready.wait()
        process.terminate()
        process.join()
        print(process.exitcode)
"""
    result = launch(script, "--report", "out.html")
    assert (result.returncode, result.stdout.split()) == (0, ["-15"] * 21)
    assert site(script, "x = ") in pages_in(tmp_path)["out-2.html"]


# ---- PyTorch ----


def test_pytorch_is_capped_whichever_thread_imports_it(launch):
    pytest.importorskip("torch")
    script = """
from concurrent.futures import ThreadPoolExecutor
older = ThreadPoolExecutor(1)
older.submit(int).result()
torch = ThreadPoolExecutor().submit(__import__, "torch").result()
print(type(torch.__loader__).__name__)
print(type(older.submit(torch.empty, 1 << 22).exception()).__name__)
try:
    torch.empty(1 << 22)
except torch.OutOfMemoryError:
    print("caught")
for make in torch.empty, __import__("numpy").empty:
    try:
        list(torch.utils.data.DataLoader([1 << 22], None, collate_fn=make, num_workers=1))
    except MemoryError as error:
        print("worker process 0" in str(error) and "capacity 8.0 MiB" in str(error))
held = [torch.ones(1 << 18) for _ in range(128)]
"""
    result = launch(script, "--capacity", "8MiB")
    assert result.stdout.split() == [
        "SourceFileLoader",
        "OutOfMemoryError",
        "caught",
        *["True"] * 2,
    ]
    assert result.returncode == 1 and "ArenaExhausted: cannot allocate 1.0 MiB" in result.stderr
    assert "PyTorch's CPU tensors, in the Python threads of the main process and 2" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loaders_workers_get_pages_however_they_end(launch, tmp_path, method):
    pytest.importorskip("torch")
    script = f"""
import torch
def load(n):
    return torch.ones(n).sum()
def loader(n, **options):
    return torch.utils.data.DataLoader(
        [n] * 4, None, collate_fn=load, num_workers=1, multiprocessing_context={method!r}, **options
    )
if __name__ == "__main__":
    persistent = loader(1 << 19, persistent_workers=True)
    print(*(int(sum(persistent)) for _ in range(2)))
    unfinished = iter(loader(1 << 18))  # it gets SIGTERM at exit
    next(unfinished)
"""
    result = launch(script, "--report", "out.html")
    assert (result.returncode, result.stdout) == (0, "2097152 2097152\n")
    assert re.search(r"peaks: 2.0 MiB .pid \d+., 1.0 MiB", result.stderr)
    assert "Error" not in result.stderr
    pages = pages_in(tmp_path)
    assert all(site(script, "torch.ones") in pages[f"out-{n}.html"] for n in (2, 3))


@pytest.mark.slow
def test_with_no_compiler_pytorch_is_said_to_be_uncovered_and_a_cap_fails(launch, tmp_path):
    pytest.importorskip("torch")
    script, variables = "import torch; print('ran')", {"CXX": "false", "XDG_CACHE_HOME": tmp_path}
    result = launch(script, **variables)
    assert result.stdout == "ran\n" and "needs a C++20 compiler" in result.stderr
    assert "Covered: NumPy's arrays, " in result.stderr and "PyTorch is NOT" in result.stderr
    result = launch(script, "--capacity", "1G", **variables)
    assert (result.returncode, result.stdout) == (1, "")
    assert "--capacity cannot take effect" in result.stderr
