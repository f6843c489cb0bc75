"""These tests need a wgpu adapter, and `make test-wgpu` runs them."""

import pytest


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.wgpu)
