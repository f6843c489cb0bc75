"""A module's mode takes effect in graphs and steps that were built before it changed."""

import numpy as np
import pytest
from support.models import assert_same_bits, builder

from graph import GraphError, checkpoint, nn, ops, optim

ONES = np.ones((4, 50), "float32")


class Drops(nn.Module):
    def forward(self, x):
        return ops.dropout(x, 0.5)

    def twice(self, x):
        return ops.dropout(2 * x, 0.5) / 2


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Drops(), Drops()

    def forward(self, x):
        return self.first(x), self.second(x), ops.dropout(x, 0.5)


def dropped(outputs):
    return [bool((output == 0).any()) for output in outputs]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("engine", ["native", "numpy"])
def test_each_node_follows_its_innermost_module(compiled, engine):
    m, b = Pair(), builder(engine=engine)
    g = b.build(m(b.input("x")))
    run = g.compile() if compiled else g.forward

    def expect(*flags):
        for _ in range(3):  # walked, recorded and replayed
            assert dropped(run(ONES)) == [*flags]

    expect(True, True, True)
    m.first.eval()
    expect(False, True, True)
    m.eval()
    expect(False, False, False)
    m.second.train()
    expect(False, True, False)
    g.training = False
    expect(False, False, False)
    m.train()
    expect(False, False, False)
    g.training = True
    expect(True, True, True)


def test_any_method_follows_the_mode():
    m, b = Drops(), builder()
    x = b.input("x")
    g = b.build(m.twice(x), m.forward(x), ops.dropout(x, 0.5))
    m.eval()
    assert dropped(g.forward(ONES)) == [False, False, True]


def test_a_mode_that_returns_finds_its_plan():
    m, b = Pair(), builder()
    step = b.build(m(b.input("x"))).compile()
    plans = []
    for mode in (True, False, True, False):
        m.train(mode)
        step(ONES)
        plans.append(step.plan)
    assert plans[0] is plans[2] and plans[1] is plans[3] and plans[0] is not plans[1]


@pytest.mark.parametrize("trained", [False, True])
def test_backward_keeps_the_mode_of_its_forward(trained):
    m, b = Drops(), builder()
    g = b.build(checkpoint(m, b.input("x", requires_grad=True)))
    for _ in range(3):
        m.train(trained)
        y = g.forward(ONES)
        m.train(not trained)
        assert_same_bits([g.backward(ONES)["x"]], [y])
        assert dropped([y]) == [trained]


def test_a_gradient_value_follows_the_module_that_it_differentiates():
    m, b = Drops(), builder()
    x = b.input("x")
    y = m(x)
    g = b.build(y, ops.grad(y, x))
    for mode in (True, False):
        m.train(mode)
        y, dx = g.forward(ONES)
        assert_same_bits([dx], [y])
        assert dropped([y]) == [mode]


def test_a_frozen_batch_norm_keeps_its_statistics_while_the_rest_trains():
    m, b = nn.Sequential(nn.BatchNorm2d(2), nn.BatchNorm2d(2)), builder()
    step = b.build(ops.mean(m(b.input("x")) ** 3)).compile(optim.SGD(m.parameters(), 0.1))
    x = np.random.default_rng(0).normal(size=(4, 2, 3, 3))
    step(x)
    m[0].eval()
    before = m.state_dict()
    step(x)
    changed = {key for key, now in m.state_dict().items() if (now != before[key]).any()}
    assert {"0.weight", "1.running_var"} <= changed
    assert not changed & {"0.running_mean", "0.running_var", "0.num_batches_tracked"}
    assert m[0].running_mean not in m.parameters()


def test_errors_and_reports_name_a_node_by_its_module():
    m = nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 2, name="own")))
    b = builder()
    g = b.build(m(b.input("x")))
    with pytest.raises(GraphError, match=r"^0\.linear#0: "):
        g.forward(ONES)
    g.forward(ONES[:, :3])
    assert "1.0.linear#1" in str(g.report()) and "own#2" in str(g.report())


def test_a_python_branch_on_the_mode_is_reported_when_it_goes_stale():
    class Branches(nn.Module):
        def forward(self, x):
            return 2 * x if self.training else -x

    m, b = Branches(), builder()
    x = b.input("x")
    m.eval()(x)
    g = b.build(m.train()(x))  # no graph had been built, so that was no cause for a warning
    with pytest.warns(UserWarning, match="Branches.forward reads self.training"):
        m.eval()
    assert (g.forward(ONES) == 2).all() and (b.build(m(x)).forward(ONES) == -1).all()
