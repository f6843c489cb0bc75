"""Settings for the whole suite."""

import os

import pytest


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
