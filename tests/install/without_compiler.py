"""Uses an installed pinarena with PyTorch, where there is no compiler."""

import copy
import os
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import torch

import graph.torch
from arena import Arena

for tool in ("cc", "c++", "gcc", "g++", "clang", "as", "ld", "cmake", "ninja"):
    assert not shutil.which(tool), f"{tool} is on PATH"
assert Path(graph.__file__).is_relative_to(sys.prefix), f"{graph} is not the installed one"

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.GELU(), torch.nn.Linear(8, 1))
x = torch.randn(16, 6)


def loss_of(model):
    return (model(x) - x[:, :1]).square().mean()


def losses(how):
    twin = copy.deepcopy(model)
    opt = torch.optim.AdamW(twin.parameters(), lr=0.05)
    forward = torch.compile(twin, backend="pinarena") if how == "backend" else twin

    def step():
        opt.zero_grad()
        loss = loss_of(forward)
        loss.backward()
        opt.step()
        return loss.detach()

    if how == "compile_step":
        step = graph.torch.compile_step(lambda: loss_of(twin), opt, fallback="error")
    return torch.stack([step() for _ in range(10)])


eager = losses("eager")
assert eager[-1] < eager[0] / 2, eager
for how in ("compile_step", "backend"):
    torch.testing.assert_close(losses(how), eager)
assert graph.torch.default_arena().stats().allocs, "the backend did not run"

# What needs a compiler says so once, and leaves the arena and PyTorch as they were.
a = Arena()
parts = torch._C._autograd, torch.autograd.function.BackwardCFunction  # `track` wraps these
before = [dict(vars(part)) for part in parts]
for enter in (lambda: a.use("torch"), lambda: a.track(model), lambda: a.install("torch")):
    try:
        with enter():
            sys.exit("error: it needed no compiler")
    except RuntimeError:
        shown = traceback.format_exc()
    assert shown.count("Traceback") == 1 and "needs a C++20 compiler" in shown, shown
    loss_of(model).backward()
    assert not a.stats().allocs and not a.trace
    assert [dict(vars(part)) for part in parts] == before
assert not list(Path(os.environ["XDG_CACHE_HOME"]).glob("pinarena/*"))

Path("program.py").write_text("import torch")
command = (sys.executable, "-m", "arena", "--capacity", "1G", "program.py")
done = subprocess.run(command, capture_output=True, text=True)
assert done.returncode == 1 and done.stderr.count("needs a C++20 compiler") == 1, done.stderr
assert done.stderr.count("Traceback") <= 1, done.stderr
print(f"PyTorch {torch.__version__} with no compiler: loss {eager[0]:.3f} to {eager[-1]:.3f}")
