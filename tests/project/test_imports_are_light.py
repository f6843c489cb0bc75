"""ml_dtypes is slow to import, so only a program that uses bfloat16 waits for it."""

import subprocess
import sys

import pytest

TRAINING = """
import sys, tempfile
import numpy as np
import graph
from graph import Builder, nn, ops, optim

assert graph.Node().empty(2, sys.argv[1]).dtype.name == sys.argv[1]
model, b = nn.Sequential(nn.Linear(4, 4, dtype=sys.argv[1]), nn.GELU()), Builder(check=True)
g = b.build(ops.mse_loss(model(b.input("x")), 0))
step = g.compile(opt := optim.AdamW(model.parameters()))
assert step(np.ones((2, 4))).dtype.name == sys.argv[1]
with tempfile.TemporaryDirectory() as folder:
    graph.save(f"{folder}/weights", g, opt)
    graph.load(f"{folder}/weights", g, opt)
print("ml_dtypes" in sys.modules)
"""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ml_dtypes_is_imported_only_for_bfloat16(dtype):
    done = subprocess.run([sys.executable, "-c", TRAINING, dtype], capture_output=True, text=True)
    assert done.stdout.strip() == str(dtype == "bfloat16"), done.stderr
