"""What Python code may do while it is traced, and what it is told when it may not."""

import copy
import random
import re
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from graph import GraphError
from graph.torch import TracingWarning, compile_step

close = torch.testing.assert_close
Pair = namedtuple("Pair", "first second")


@dataclass
class Batch:
    x: torch.Tensor
    weight: float
    name: str


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


def test_tensors_come_and_go_in_any_nesting():
    def fn(batch, pair, *, more):
        total = batch.x.sum() * batch.weight + pair.first + more["a"][0].x
        return {"t": [total, Pair(batch.x.max(0), None)], "b": Batch(batch.x * 2, 1.5, batch.name)}

    step = compile_step(fn, fallback="error")
    for n, weight in ((3, 0.5), (4, 2.0)):
        args = Batch(torch.randn(n, 2), weight, "text"), Pair(torch.randn(()), None)
        more = {"a": (Slotted(torch.randn(())),)}
        got, want = step(*args, more=more), fn(*args, more=more)
        close(got["t"], want["t"])
        assert type(got["t"][1]) is Pair
        close(got["t"][1].first.indices, want["t"][1].first.indices)
        close(got["b"].x, want["b"].x)
        assert (got["b"].weight, got["b"].name) == (1.5, "text")
    assert step.traces == 1


def test_other_arguments_are_part_of_the_trace():
    step, x = compile_step(lambda x, n: x * n), torch.ones(2, dtype=torch.int64)
    for n in (1, 2, True, 1):
        close(step(x, n), x * n)
    assert step.traces == 3
    with pytest.raises(GraphError, match=r"NumPy array.*torch\.from_numpy"):
        step(x, np.ones(2))


def test_sizes_and_items_are_returned_as_numbers():
    def fn(x, scale):
        return (
            x.shape,
            len(x.T) + x.shape[0],
            scale * 2,
            x.mean().item() * scale,
            (x > 0).sum().item(),
        )

    step = compile_step(fn)
    for x, scale in ((torch.randn(3, 2), 0.5), (torch.randn(5, 2), 3.0)):
        got, want = step(x, scale), fn(x, scale)
        assert [*map(type, got)] == [*map(type, want)]
        assert got[0] == want[0]
        assert got[1:] == pytest.approx(want[1:], rel=1e-5, abs=1e-6)
    assert step.traces == 1


@pytest.mark.parametrize(
    ("fn", "traces"),
    [
        (lambda x: x.sum(0) / x.shape[0] ** 0.5, 1),
        (lambda x: x * torch.tensor(x.shape[0]), 1),
        (lambda x: x.sum(0) / len(x) if len(x) > 1 else x, 1),
        (lambda x: x[: x.shape[0] // 2], 1),
        (lambda x: x * 2 if x.shape[0] > 4 else x, 2),
        (lambda x: sum(x[i] * i for i in range(len(x))), 3),
        (lambda x: x * float(np.sqrt(x.shape[0])), 3),
        (lambda x: x * {4: 1, 6: 2, 8: 3}[x.shape[0]], 3),
        (lambda x: x * torch.arange(x.shape[0]).max().item(), 3),
    ],
)
def test_a_new_size_needs_a_new_trace_only_if_python_looked_at_it(fn, traces):
    step = compile_step(fn, fallback="error")
    for n in (4, 6, 8, 4):
        x = torch.randn(n, 3)
        close(step(x), fn(x))
    assert step.traces == traces


def test_sizes_zero_and_one_broadcast_as_in_eager():
    def fn(x, y):
        return (x + y).squeeze().sum(-1)

    step = compile_step(fn)
    for rows in ((3, 3), (1, 3), (1, 1), (0, 1), (4, 4)):
        x, y = (torch.randn(n, 2) for n in rows)
        close(step(x, y), fn(x, y))
    with pytest.raises(RuntimeError, match=r"size|shape|broadcast"):
        step(torch.ones(3, 2), torch.ones(4, 2))


def test_a_write_reaches_an_argument_only_if_its_layout_made_a_view():
    step = compile_step(lambda x: x.contiguous().mul_(2).sum())
    for x, after in ((torch.ones(3, 3), 2.0), (torch.ones(3, 3).T, 1.0), (torch.ones(3, 3), 2.0)):
        assert step(x) == 18 and (x == after).all()


def test_floats_are_inputs_and_python_may_branch_on_them():
    def fn(x, alpha):
        return (x * (1 - alpha) if alpha > 0 else x + alpha).clamp(max=alpha * alpha)

    step, x = compile_step(fn, fallback="error"), torch.randn(5, dtype=torch.float64)
    for alpha in (0.1, 1 / 3, -0.5, -1e-9, 0.7):
        close(step(x, alpha), fn(x, alpha), rtol=1e-14, atol=0)
    assert step.traces == 2
    close(step(x, float("inf")), fn(x, float("inf")))


class Stateful(nn.Module):
    """It rebinds a buffer, a plain attribute that starts as None, and an entry of a dict."""

    def __init__(self):
        super().__init__()
        self.linear, self.state, self.seen = nn.Linear(3, 3), None, {}
        self.register_buffer("average", torch.zeros(3))

    def forward(self, x):
        h = self.linear(x if self.state is None else x + self.state[0])
        self.state, self.seen["h"] = (h.detach(), x.shape[0]), h.detach() * 2
        self.average = 0.9 * self.average + 0.1 * h.detach().mean(0)
        return (h - self.average).square().mean()


def test_tensors_that_forward_assigns_to_a_module_are_assigned_at_every_step():
    model = Stateful()
    twin = copy.deepcopy(model)
    step = compile_step(model, torch.optim.SGD(model.parameters(), 0.1), fallback="error")
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for turn in range(6):
        if turn == 4:
            model.state = twin.state = None
        x = torch.randn(2, 3)
        optimizer.zero_grad()
        (loss := twin(x)).backward()
        optimizer.step()
        close(step(x), loss.detach())
        close(
            (model.state_dict(), model.state, model.seen),
            (twin.state_dict(), twin.state, twin.seen),
        )
    assert step.traces <= 3


def test_draws_and_counters_in_python_are_warned_of():
    model = nn.Linear(2, 2)
    model.calls = 0

    def counting(x):
        model.calls += 1
        return model(x) * model.calls

    for fn, cause in (
        (lambda x: x * random.random(), "^random was drawn"),
        (lambda x: x * np.random.beta(1, 1), "^numpy.random was drawn"),
        (counting, "the number 'calls'"),
    ):
        with pytest.warns(TracingWarning, match=cause):
            compile_step(fn)(torch.ones(2))


def test_a_tensor_that_python_keeps_is_warned_of():
    kept = []

    def fn(x):
        kept.append(x.exp())
        return x.sum()

    with pytest.warns(TracingWarning, match=rf"aten.exp.*{re.escape(__file__)}:\d+"):
        compile_step(fn)(torch.ones(2))
    with pytest.raises(GraphError, match="kept from an earlier trace"):
        compile_step(lambda x: x + kept[0])(torch.ones(2))


def swallowing(x):
    try:
        return x * 2 if x.sum() > 0 else x
    except Exception:
        return x


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * 2 if x.sum() > 0 else x,
        lambda x: x * 2 if x.sum().item() > 0 else x,
        lambda x: x * x.sum().item(),
        lambda x: x * float(x.sum()),
        lambda x: (print(x.sum().item()), x)[1],
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x * x.tolist()[0][0],
        lambda x: x * torch.from_numpy(x.detach().numpy()),
        lambda x: x[: int(x.argmax())],
        swallowing,
    ],
)
def test_dependence_on_a_value_names_the_line_and_the_backend(fn):
    model = nn.Linear(3, 3)
    optimizer, before = torch.optim.AdamW(model.parameters()), copy.deepcopy(model.state_dict())
    step = compile_step(lambda x: fn(model(x)).float().sum(), optimizer)
    line = fn.__code__.co_firstlineno + 2 * (fn is swallowing)
    with pytest.raises(GraphError, match=rf'{re.escape(__file__)}:{line}\b.*backend="pinarena"'):
        step(torch.ones(2, 3))
    close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state


def test_a_distribution_still_checks_its_arguments():
    model = nn.Linear(3, 3)
    optimizer = torch.optim.AdamW(model.parameters())

    def fn(x, action):
        # Dynamo, which another test may have run, turns the checks off by default.
        policy = torch.distributions.Categorical(logits=model(x), validate_args=True)
        return policy.log_prob(action).sum()

    step, action = compile_step(fn, optimizer, fallback="error"), torch.tensor([0, 2])
    step(torch.ones(2, 3), action)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    for args in ((torch.full((2, 3), torch.nan), action), (torch.ones(2, 3), action + 1)):
        with pytest.raises(ValueError, match=rf"{re.escape(__file__)}:\d+.*invalid values"):
            step(*args)
    close((model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)


def under_autocast(x):
    with torch.autocast("cpu"):
        return x @ x.T


@pytest.mark.parametrize(
    ("fn", "x", "message"),
    [
        (torch.sum, torch.ones(2, device="meta"), r"is on meta.*\.cpu\(\)"),
        (torch.sum, torch.eye(2).to_sparse(), r"is sparse.*to_dense"),
        (torch.sum, torch.ones(2, dtype=torch.complex64), "is complex"),
        (torch.sum, torch.ones(2, dtype=torch.float16), r"float16.*\.float\(\)"),
        (lambda x: x.to("meta"), torch.ones(2), r"test_tracing.py:\d+.*aten.to.* is on meta"),
        (lambda x: x.to_sparse(), torch.ones(2), r"test_tracing.py:\d+.*sparse"),
        (lambda x: torch.fft.fft(x).abs(), torch.ones(2), r"test_tracing.py:\d+.*fft.* is complex"),
        (under_autocast, torch.ones(2, 2), r"test_tracing.py:\d+.*autocast is on"),
        (nn.Linear(2, 2, device="meta"), torch.ones(2), "'weight' is on meta"),
        (nn.Linear(2, 2).half(), torch.ones(2), r"'weight' is torch.float16.*\.bfloat16\(\)"),
        (nn.LazyLinear(2), torch.ones(2), "not initialised.*call the model once"),
    ],
)
def test_what_no_graph_can_hold_is_refused(fn, x, message):
    with pytest.raises(GraphError, match=message):
        compile_step(fn)(x)


def test_the_functions_own_error_comes_through_and_pytorch_is_as_it_was():
    model = Stateful()

    def fn(x):
        model(x)
        raise KeyError("mine")

    average = model.average
    with pytest.raises(KeyError, match="mine"):
        compile_step(fn)(torch.ones(2, 3))
    assert (model.state, model.seen) == (None, {}) and model.average is average
    assert "__getattribute__" not in vars(nn.Module) and not torch.compiler.is_compiling()
    assert type(len) is type(abs)
    assert model(torch.ones(2, 3)).grad_fn is not None


def test_nodes_are_named_by_module_path():
    model = nn.Sequential(nn.Linear(3, 3), nn.ModuleDict({"inner": nn.Linear(3, 1)})["inner"])
    model.add_module("block", nn.Sequential(nn.Linear(1, 2)))
    step = compile_step(lambda x: model(x).sum(), torch.optim.SGD(model.parameters()))
    nodes = {row.node.partition("#")[0] for row in step.profile(torch.ones(2, 3), repeat=1).rows}
    assert {"0.linear", "block.0.linear"} <= nodes
