"""These tests run on the emulator, or with PINARENA_TEST_GPU=1 on a GPU."""

import pytest
from support.gpu import ON_GPU, computing_nodes, emulator, gpu, on_gpu, parametrize_gpu

__all__ = ["computing_nodes", "emulator", "gpu", "on_gpu"]


def pytest_generate_tests(metafunc):
    parametrize_gpu(metafunc)


@pytest.fixture(params=["gpu"] if ON_GPU else ["forwards", "backwards"])
def gpu_in_both_orders(request, gpu):
    if not ON_GPU:
        request.getfixturevalue("emulator").variable("backwards").value = (
            request.param == "backwards"
        )
