"""python -m arena, over workers, signals and PyTorch."""

import json
import re

import pytest
from support.lines import site


def pages_in(folder):
    return {path.name: path.read_text() for path in folder.glob("out*.html")}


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
def test_joblibs_workers(run_script):
    pytest.importorskip("joblib")
    script = """
import joblib, numpy as np
joblib.Parallel(2)([joblib.delayed(np.ones)(1 << 20)])
"""
    errors = run_script(script, "--capacity", "1MiB").stderr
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


def test_many_workers_get_one_line_and_a_few_pages_that_link_to_each_other(run_script, tmp_path):
    errors = run_script(FORKS, "--report", "out.html").stderr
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
def test_sigterm_writes_the_pages_and_keeps_its_status(run_script, tmp_path, handler, wait, status):
    result = run_script(TERMINATED.format(handler, wait), "--report", "out.html")
    assert result.returncode == status and "holders at exit" in result.stderr
    pages = pages_in(tmp_path)
    assert '"out-2.html"' in pages["out.html"] and '"out.html"' in pages["out-2.html"]


def test_workers_that_are_ended_by_sigterm_die_of_it_and_get_pages(run_script, tmp_path):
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
    result = run_script(script, "--report", "out.html")
    assert (result.returncode, result.stdout.split()) == (0, ["-15"] * 21)
    assert site(script, "x = ") in pages_in(tmp_path)["out-2.html"]


# ---- PyTorch ----


def test_pytorch_is_capped_whichever_thread_imports_it(run_script):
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
    result = run_script(script, "--capacity", "8MiB")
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
def test_a_data_loaders_workers_get_pages_however_they_end(run_script, tmp_path, method):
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
    result = run_script(script, "--report", "out.html")
    assert (result.returncode, result.stdout) == (0, "2097152 2097152\n")
    assert re.search(r"peaks: 2.0 MiB .pid \d+., 1.0 MiB", result.stderr)
    assert "Error" not in result.stderr
    pages = pages_in(tmp_path)
    assert all(site(script, "torch.ones") in pages[f"out-{n}.html"] for n in (2, 3))


@pytest.mark.slow
def test_with_no_compiler_pytorch_is_said_to_be_uncovered_and_a_cap_fails(run_script, tmp_path):
    pytest.importorskip("torch")
    script, variables = "import torch; print('ran')", {"CXX": "false", "XDG_CACHE_HOME": tmp_path}
    result = run_script(script, **variables)
    assert result.stdout == "ran\n" and "needs a C++20 compiler" in result.stderr
    assert "Covered: NumPy's arrays, " in result.stderr and "PyTorch is NOT" in result.stderr
    result = run_script(script, "--capacity", "1G", **variables)
    assert (result.returncode, result.stdout) == (1, "")
    assert "--capacity cannot take effect" in result.stderr
