"""The machine and the process that a benchmark runs in."""

import platform
import re
import signal
import sys
from importlib.metadata import version
from pathlib import Path


def describe_machine(frameworks: list[str]) -> str:
    import graph  # not above, since a worker may have to take it from an older commit

    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [models[0] if models else platform.machine(), f"{graph.get_num_threads()} threads"]
    packages = sorted({name.partition("-")[0] for name in frameworks} - {"pinarena", "older"})
    return ", ".join(parts + [f"{package} {version(package)}" for package in packages])


def resident_bytes(field: str = "VmRSS") -> int:
    """The process's memory now, or with "VmHWM" at its peak. Unlike `ru_maxrss`, that does not
    start from the peak of the process that launched this one."""
    (kib,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kib)


def forget_peak() -> None:
    """Has "VmHWM" start again from the process's present size."""
    Path("/proc/self/clear_refs").write_text("5")


def unwind_on_sigterm() -> None:
    """Workers are stopped between their turns, and would stay behind if this process just died."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
