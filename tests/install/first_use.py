"""Trains, saves and loads a small model with an installed pinarena, and says what ran."""

import os
import platform
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

import arena
import graph
from graph import Builder, nn, ops, optim

STEPS = 25


def classifier():
    nn.manual_seed(0)
    b = Builder()
    hidden = ops.gelu(nn.Linear(12, 24, name="hidden")(b.input("x")))
    g = b.build(ops.cross_entropy(nn.Linear(24, 3, name="head")(hidden), b.input("y")))
    return g, optim.AdamW(g.parameters(), lr=0.03)


for package in (arena, graph):
    assert Path(package.__file__).is_relative_to(sys.prefix), f"{package} is not the installed one"

x = np.random.default_rng(0).standard_normal((50, 12), "float32")
batch = {"x": x, "y": x[:, :3].argmax(axis=1)}

g, opt = classifier()
losses = []
for _ in range(STEPS):
    opt.zero_grad()
    losses.append(float(g.forward(**batch)))
    g.backward()
    opt.step()
assert losses[-1] < losses[0] / 4, f"the loss did not fall: {losses}"

twin, opt = classifier()
step = twin.compile(opt)
assert [float(step(**batch)) for _ in range(STEPS)] == losses, "the compiled step differs"

loaded, _ = classifier()
with tempfile.TemporaryDirectory() as folder:
    graph.save(Path(folder, "model.safetensors"), g)
    graph.load(Path(folder, "model.safetensors"), loaded)
assert loaded.forward(**batch) == g.forward(**batch), "the loaded model differs"

names = ("numpy", "cffi", "ml_dtypes", "safetensors", "tqdm")
libraries = ", ".join(f"{name} {version(name)}" for name in names)
print(
    f"Python {platform.python_version()}, {os.confstr('CS_GNU_LIBC_VERSION')}, {libraries}: "
    f"loss {losses[0]:.3f} to {losses[-1]:.3f} on {graph.provenance()['isa']}"
)
