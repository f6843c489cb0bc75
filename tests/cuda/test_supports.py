"""The NumPy and CUDA engines claim exactly the kernels that they have."""

import numpy as np
import pytest
from support.models import builder

from graph import Parameter, ops
from graph.engines.cuda.launches import LOWERINGS
from graph.engines.dtypes import BOOL, FLOAT32, INT64
from graph.engines.kernels import KERNELS
from graph.engines.numpy import kernels as reference


@pytest.fixture(params=["numpy", "cuda"])
def engine_and_kernels(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param, LOWERINGS if request.param == "cuda" else reference.KERNELS


def test_an_engine_supports_the_table_and_no_more(engine_and_kernels):
    engine = builder(engine_and_kernels[0])._engine
    missing = {name for name in KERNELS if not engine.supports(name, FLOAT32)}
    assert missing == {
        it.name for it in KERNELS.values() if it.cpu_only or FLOAT32 not in it.dtypes
    }
    assert engine.supports("gather", INT64) and not engine.supports("softmax", BOOL)
    assert not engine.supports("matmul", np.dtype("float16"))
    assert not engine.supports("no such kernel", FLOAT32)


def test_an_op_runs_without_a_kernel_that_the_engine_lacks(engine_and_kernels, monkeypatch):
    name, kernels = engine_and_kernels
    x = np.float32([[1, 2, 3]])
    monkeypatch.delitem(kernels, "softmax")
    g = builder(name).build(ops.softmax(Parameter(x)))
    assert not g.engine.supports("softmax", FLOAT32)
    np.testing.assert_allclose(g.forward(), np.exp(x) / np.exp(x).sum(), rtol=1e-6)
