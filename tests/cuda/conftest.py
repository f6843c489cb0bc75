"""These tests run on the emulator, or with PINARENA_TEST_GPU=1 on a GPU."""

import os

import pytest

ON_GPU = os.environ.get("PINARENA_TEST_GPU") == "1"


@pytest.fixture
def emulator():
    from support.emulator import device  # skips without CuPy

    with device.emulated():
        yield device


@pytest.fixture
def on_gpu():
    return ON_GPU


@pytest.fixture
def gpu(request):
    if not ON_GPU:
        request.getfixturevalue("emulator")


@pytest.fixture(params=["gpu"] if ON_GPU else ["forwards", "backwards"])
def gpu_in_both_orders(request):
    if not ON_GPU:
        request.getfixturevalue("emulator").variable("backwards").value = (
            request.param == "backwards"
        )
