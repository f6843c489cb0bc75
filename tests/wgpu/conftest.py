"""These tests need a wgpu adapter, and `make test-wgpu` runs them."""

import pytest

from graph.engines.wgpu import templates


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.wgpu)


@pytest.fixture
def retune(monkeypatch):
    """`monkeypatch.setattr` for what a lowering reads, which also forgets the earlier lowerings."""

    def change(*arguments):
        monkeypatch.setattr(*arguments)
        templates.lowered.cache_clear()

    yield change
    templates.lowered.cache_clear()
