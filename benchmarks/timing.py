"""Timing a call in a process that has thread pools."""

import time
from collections.abc import Callable

BURST_SECONDS = 0.01

Run = Callable[[], object]


def seconds_of(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def wait_until_idle() -> None:
    """Both pools spin after their work, and would take a core from the other."""
    for _ in range(200):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return
    raise RuntimeError("a thread pool is still spinning after two seconds")


def burst(run: Run) -> float:
    """Seconds a call, after a warm-up that wakes the threads and fills the caches."""
    calls, start = 0, time.perf_counter()
    while time.perf_counter() - start < BURST_SECONDS:
        run()
        calls += 1
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls
