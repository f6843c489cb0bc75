"""The fixtures of tests that run on the emulator, or with PINARENA_TEST_GPU=1 on an NVIDIA GPU."""

import os
from contextlib import nullcontext

import pytest

from graph.engines.cuda.driver import Gpu

ON_GPU = os.environ.get("PINARENA_TEST_GPU") == "1"
FEW, MANY = 2, 132
"""Counts of multiprocessors, by which a launch chooses its tiles. With the emulator's few, small
operands get the tiles that a large model gets from the many of an H100."""


@pytest.fixture
def emulator():
    from support.emulator import device  # skips without CuPy

    with device.emulated():
        yield device


@pytest.fixture
def on_gpu():
    return ON_GPU


@pytest.fixture
def gpu(request, monkeypatch):
    """Its parameter, if it has one, is a count of multiprocessors in place of the GPU's own."""
    use_gpu(request, monkeypatch, getattr(request, "param", None))


def use_gpu(request, monkeypatch, multiprocessors=None):
    if not ON_GPU:
        request.getfixturevalue("emulator")
    if multiprocessors:
        forced = property(
            lambda _: multiprocessors, lambda it, own: vars(it).update(multiprocessors=own)
        )
        monkeypatch.setattr(Gpu, "multiprocessors", forced, raising=False)


def counts_to_run(every_variant, on_gpu=ON_GPU):
    """A GPU runs each test as it is, which is None here, and also as the emulator does."""
    return [*([None] if on_gpu else []), FEW, *([MANY] if every_variant else [])]


def parametrize_gpu(metafunc):
    every_variant = metafunc.definition.get_closest_marker("every_variant")
    if "gpu" in metafunc.fixturenames and len(counts := counts_to_run(every_variant)) > 1:
        ids = [f"{count or 'all'}_multiprocessors" for count in counts]
        metafunc.parametrize("gpu", counts, indirect=True, ids=ids)


@pytest.fixture
def computing_nodes(request):
    """A scope in which custom nodes may compute, which CuPy cannot do on the emulator."""
    return nullcontext if ON_GPU else request.getfixturevalue("emulator").numpy_for_nodes
