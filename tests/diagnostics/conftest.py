"""Fixtures for the tests of the page."""

import pytest
from support.browser import DESKTOP, browser


@pytest.fixture(
    scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
)
def tab(request):
    with browser(request.param) as tab:
        yield tab


@pytest.fixture
def show(tab, tmp_path):
    """Saves and opens a page, which must then make no error and ask for no other file."""

    def show(source, size=DESKTOP, by_event=True):
        source.save(tmp_path / "page.html")
        tab.open((tmp_path / "page.html").as_uri(), size)
        if by_event:  # by time, where a block lies on the screen would depend on the scheduler
            tab.js("update({ byTime: false }), showAll()")
            tab.settle()
        return tab

    yield show
    assert tab.js("[...complaints, ...performance.getEntriesByType('resource')]") == []
