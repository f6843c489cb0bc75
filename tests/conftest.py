"""Settings for the whole suite."""

import os

import ml_dtypes  # noqa: F401  (so that NumPy knows the name "bfloat16")
import pytest

from graph.engines import _kernels

pytest_plugins = ["support.gpu_run"] if os.environ.get("PINARENA_TEST_GPU") == "1" else []


@pytest.fixture(params=_kernels.ISAS)
def isa(request):
    """Runs a test once on each ISA that this CPU has."""
    before = _kernels.isa()
    assert _kernels.select_isa(request.param)
    yield request.param
    _kernels.select_isa(before)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _without_skips((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _without_skips((yield))


def _without_skips(report):
    """CI installs every optional package, so there a skip means that a check was lost."""
    if report.skipped and os.environ.get("PINARENA_NO_SKIPS") == "1":
        report.outcome = "failed"
        report.longrepr = f"skipped while PINARENA_NO_SKIPS=1: {report.longrepr}"
    return report
