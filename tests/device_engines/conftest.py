"""Each test here runs on every engine that has a device of its own, in float32 or bfloat16."""

import numpy as np
import pytest
from support.gpu import ON_GPU, computing_nodes, emulator
from support.models import assert_same_bits, builder

__all__ = ["computing_nodes", "emulator"]

ENGINES = ["cuda", pytest.param("wgpu", marks=pytest.mark.wgpu)]
TOLERANCES = {"float32": 1e-4, "bfloat16": 2**-6}
"""As shares of an array's largest magnitude, for an engine that does not promise the CPU's bits."""


@pytest.fixture(params=["cuda"] if ON_GPU else ENGINES)
def engine(request):
    """Its name. Custom nodes may compute with the arrays that they are given."""
    if request.param != "cuda":
        yield request.param
        return
    with request.getfixturevalue("computing_nodes")():
        yield request.param


@pytest.fixture
def assert_agree(engine):
    """Compares arrays of the engine's with those of the native one, in any nesting of lists."""
    engines = (builder(it)._engine for it in (engine, "native"))
    same = all(it.provenance()["portable_bits"] for it in engines)
    return assert_same_bits if same else _assert_close


@pytest.fixture
def assert_follows_cpu(engine, assert_agree):
    """Calls a function with the engine's name and with "native", and compares the results."""
    return lambda run: assert_agree(run(engine), run("native"))


def _assert_close(found, expected):
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            _assert_close(*pair)
    elif expected.dtype.name not in TOLERANCES:
        assert_same_bits(found, expected)
    else:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        wide = expected.astype("float32")
        allowed = TOLERANCES[expected.dtype.name] * np.abs(wide).max(initial=1e-2)
        np.testing.assert_allclose(found.astype("float32"), wide, 0, allowed, equal_nan=False)
