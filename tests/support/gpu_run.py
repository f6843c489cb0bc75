"""A pytest plugin for a run on a GPU: which tests it takes, and how it goes on after a fault."""

import os
from pathlib import Path

import pytest

from arena import Arena

TESTS = Path(__file__).parents[1]
FOLDERS = TESTS / "cuda", TESTS / "device_engines"
"""All their tests can run on a GPU, except those that ask for the emulator. A test elsewhere has
the marker `gpu`."""

_failed = set()


def _in_a_gpu_folder(path):
    return any(map(path.is_relative_to, FOLDERS))


def pytest_ignore_collect(collection_path):
    """Other files are not even imported, since they may need packages that this run does not."""
    path = collection_path
    files = path.rglob("test_*.py") if path.is_dir() else [path] if path.suffix == ".py" else []
    wanted = any(_in_a_gpu_folder(it) or b"mark.gpu" in it.read_bytes() for it in files)
    return None if wanted else True


def pytest_collection_modifyitems(config, items):
    def runs(item):
        able = _in_a_gpu_folder(item.path) or item.get_closest_marker("gpu")
        return able and "emulator" not in item.fixturenames

    config.hook.pytest_deselected(items=[it for it in items if not runs(it)])
    items[:] = filter(runs, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        _failed.add(item.nodeid)
    return report


def pytest_runtest_logfinish(nodeid):
    """After a fault such as a bad address, CUDA fails every call of the process. A worker then
    ends, and xdist gives its other tests to a new one."""
    if nodeid in _failed and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            Arena("1MiB", device="cuda").close()
        except RuntimeError:
            os._exit(1)
