"""The `poisoned_arena` fixture. Installing pinarena makes it known to pytest. Without an
install, pass `-p arena.diagnostics.pytest_plugin`.

Every pytest run of the environment loads this file, also for a project that has an `arena` of its
own. So it imports ours only for a test that asks for the fixture.
"""

from __future__ import annotations

import gc
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

from _pinarena.conflicts import explaining

if TYPE_CHECKING:
    from arena import Arena, Report

_ARENA = pytest.StashKey["Arena"]()
_FAILED = pytest.StashKey[bool]()


@pytest.fixture
def poisoned_arena(request: pytest.FixtureRequest) -> Iterator[Arena]:
    """An arena with poison and tracing on. A test that leaves a pin on it fails."""
    with explaining("arena"):
        from arena.core import Arena

    arena, stash = Arena(poison=True, trace=True), request.node.stash
    stash[_ARENA] = arena
    yield arena
    del stash[_ARENA]
    # A failed test's traceback keeps its locals, and so their pins.
    if not stash.get(_FAILED, False):
        _fail_on_pins(arena, "a fixture")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    """Checks as part of the call, so that a leak is a failure of the test and not a teardown
    error. Pins that fixtures took beforehand may stand until their teardown."""
    before = item.stash[_ARENA].report() if _ARENA in item.stash else None
    item.stash[_FAILED] = True
    result = yield
    if _ARENA in item.stash:
        _fail_on_pins(item.stash[_ARENA], "the test", before)
    item.stash[_FAILED] = False
    return result


def _fail_on_pins(arena: Arena, culprit: str, before: Report | None = None) -> None:
    from arena.diagnostics.balance import explain_pins

    if not arena.stats().pinned_bytes:
        return
    gc.collect()  # a pin that only garbage holds is not a leak
    if pins := explain_pins(arena.report(since=before).holders):
        pytest.fail(f"poisoned_arena: {culprit} leaked; {pins}", pytrace=False)
