"""bfloat16 arrays on the device: CuPy's own, and those of parameters, files and the checker."""

import numpy as np
import pytest
from support.models import assert_same_bits, builder

import graph
from arena import Arena
from graph import Builder, GraphError, nn, ops

pytestmark = pytest.mark.usefixtures("gpu")
X = np.array([[1, -2, 0.5]], "bfloat16")


def test_parameters_move_convert_and_are_saved(tmp_path):
    def graph_of(layer, engine):
        b = builder(engine)
        return b.build(layer.weight * b.input("x"))

    layer, twin = nn.Linear(3, 1), nn.Linear(3, 1, dtype="bfloat16")
    graph_of(layer, "cuda")
    expected = layer.state_dict()["weight"].astype("bfloat16")
    g = graph_of(layer.bfloat16(), "cuda")
    assert type(layer.weight.data).__module__ == "cupy" and layer.weight.data.dtype == "bfloat16"
    assert_same_bits([g.forward(X), g.forward(layer.weight.data)], [expected * X, expected**2])
    graph.save(tmp_path / "file", g)
    graph.load(tmp_path / "file", graph_of(twin, "cuda"))
    assert_same_bits(twin.state_dict()["weight"], expected)


def test_the_checker_reads_them():
    b = Builder(Arena("1MiB", device="cuda"), "cuda", check=True)
    with pytest.raises(GraphError, match=r"sqrt#0: its output holds NaN in 1 of 3"):
        b.build(ops.sqrt(b.input("x"))).forward(X)
