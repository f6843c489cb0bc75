"""Whatever is assigned takes effect on the next step, or is refused."""

import inspect

import numpy as np
import pytest
from support.models import assert_same_bits, builder, rows, tiny_mlp, uncompiled_step, weights
from support.optimizers import COMPILED, Factored, linear

from graph import GraphError, Parameter, nn, ops, optim, scan

pytestmark = pytest.mark.filterwarnings("error")
CHANGES = {
    **dict.fromkeys(["lr", "weight_decay", "momentum", "dampening", "alpha", "eps"], 0.25),
    **dict.fromkeys(["maximize", "amsgrad", "centered", "decoupled_weight_decay"], True),
    "lr_decay": 0.5,
    "betas": (0.1, 0.2),
    "max_grad_norm": 0.01,
    "no_decay": "w",
    "ns_steps": 1,
    "ns_coefficients": (1, 1, 1),
    "adjust_lr_fn": "match_rms_adamw",
}
KINDS = optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.Muon, Factored
OPTIONS = [
    (kind, name)
    for kind in KINDS
    for name in CHANGES
    if name in {*inspect.signature(kind).parameters, "max_grad_norm", "no_decay"}
]


@COMPILED
@pytest.mark.parametrize(("kind", "name"), OPTIONS)
def test_an_option_that_is_assigned_acts_as_if_it_had_been_given(kind, name, compiled):
    grads = np.random.default_rng(0).normal(size=(3, 2, 3))
    usual = {"lr": 0.1, "weight_decay": 0.5} | ({"momentum": 0.5} if name == "dampening" else {})
    usual |= {"betas": (0.5, 0.5)} if name == "amsgrad" else {}

    def run(given, assigned):
        w = Parameter(np.ones((2, 3)), "w")
        step = linear(opt := kind([w], **usual | given), compiled)
        start = [(state, state.read()) for state in (w.state, *opt.moments())]
        for grad in grads:  # so that it has recorded its update
            step(grad)
        for state in opt.moments():
            state.write(0)
        for state, array in start:
            state.write(array)
        for option, value in assigned.items():
            setattr(opt, option, value)
        if given.keys() & {"momentum", "amsgrad", "centered"} or assigned:
            assert name == "no_decay" or getattr(opt, name) == CHANGES[name]
        for scale, grad in zip((1, 0.1, 0.01), grads):
            step(scale * grad)
        return w.data

    change = {name: CHANGES[name]}
    assert_same_bits(run({}, change), run(change, {}))
    assert (run(change, {}) != run({}, {})).any()


@pytest.mark.parametrize("kind", [optim.SGD, Factored])
def test_a_new_limit_on_the_norm_needs_no_new_plan(kind):
    g = tiny_mlp()
    step = g.compile(opt := kind(g.parameters(), max_grad_norm=1))
    step(**rows(0))
    plan, before, opt.max_grad_norm, opt.weight_decay = step.plan, weights(g), 0, 0
    step(**rows(0))
    assert step.plan is plan
    assert_same_bits(weights(g), before)


def test_clipping_that_starts_among_waiting_calls_still_skips():
    g = tiny_mlp()
    step = g.compile(opt := optim.SGD(g.parameters()), accumulate=2)
    step(**rows(0))
    opt.max_grad_norm = 1
    with pytest.warns(RuntimeWarning, match="skipped"):
        step(np.full((1, 5), np.nan), [0])
    assert_same_bits(weights(g), weights(tiny_mlp()))


def test_an_option_that_groups_do_not_share_or_cannot_have_is_refused():
    first, second = Parameter([1.0]), Parameter([1.0])
    opt = optim.SGD([{"params": first, "weight_decay": 0.5}, {"params": second, "nesterov": False}])
    with pytest.raises(GraphError, match=r'values of weight_decay.*param_groups\[i\]\["weight_d'):
        opt.weight_decay = 0.1
    with pytest.raises(GraphError, match="momentum must be a number, at least 0"):
        opt.momentum = -1
    assert not hasattr(opt, "weight_decay") and not hasattr(opt, "betas") and opt.momentum == 0
    with pytest.raises(GraphError, match="AdamW always decouples"):
        optim.AdamW([{"params": first, "decoupled_weight_decay": False}])


class Scaled(optim.Optimizer):
    sign = 1

    def __init__(self, params, lr=1.0, power=1):
        super().__init__(params, defaults={"lr": lr, "power": power})
        self.power, self.scale, self.calls = power, 1.0, 0

    def update(self, p, grad, state, hyper):
        self.calls += 0
        return p - self.sign * self.scale * grad ** hyper["power"], state


@COMPILED
def test_an_attribute_that_an_update_read_has_it_traced_again(compiled):
    w = Parameter(np.zeros(1))
    step = linear(opt := Scaled([w]), compiled)
    for name, value, move in ("scale", 1, 2), ("scale", 3, 6), ("sign", -1, -6), ("power", 2, -12):
        setattr(opt, name, value)
        for _ in range(3):
            w.data = [0]
            step([2.0])
            assert w.data == -move
    revision, opt.epoch, opt.scale = opt.revision(), 1, 3
    assert opt.revision() == revision and type(opt) is Scaled


@COMPILED
@pytest.mark.parametrize("read", [lambda opt, p: opt.lr, lambda opt, p: opt.group_of(p)["lr"]])
def test_an_option_that_an_update_reads_past_hyper_takes_effect(read, compiled):
    class Direct(optim.Optimizer):
        def update(self, p, grad, state, hyper):
            return p - read(self, w) * grad, state

    w = Parameter(np.zeros(1))
    step = linear(opt := Direct([w], lr=1), compiled)
    for lr in 1, 1, 1, 10, 100:
        opt.param_groups[0]["lr"] = lr
        step([1.0])
    assert w.data == -113


def test_an_override_of_step_is_refused_by_a_compiled_step():
    class Counting(optim.AdamW):
        def step(self):
            self.count = 1
            super().step()

    g = tiny_mlp()
    with pytest.raises(GraphError, match="Counting overrides step"):
        g.compile(opt := Counting(g.parameters()))
    uncompiled_step(g, opt)(**rows(0))
    step = g.compile(plain := optim.SGD(g.parameters()))
    step(**rows(0))
    plain.step = lambda: None
    with pytest.raises(GraphError, match="SGD overrides step"):
        step(**rows(0))


def test_what_cannot_take_effect_is_refused():
    b, g = builder(), tiny_mlp()
    step = g.compile(opt := optim.AdamW(g.parameters()), accumulate=2)
    options = [*inspect.signature(g.compile).parameters]
    for owner, names in [
        (step, options),
        (g, ["engine", "outputs", "rng"]),
        (b, ["arena", "engine", "seed", "check"]),
        (opt, ["params", "param_groups"]),
        (b.input("x"), ["dtype"]),
    ]:
        for name in names:
            with pytest.raises(GraphError, match=rf"\.{name} cannot be changed: "):
                setattr(owner, name, 3)
    with pytest.raises(GraphError, match=r"set g.training"):
        step.training = False
    with pytest.raises(GraphError, match="parameters are fixed"):
        opt.params.append(Parameter([1.0]))
    for change in opt.state.clear, opt.state[opt.params[0]].popitem:
        with pytest.raises(GraphError, match="state cannot be replaced"):
            change()
    assert (step.accumulate, step.optimizer, step.training, b.seed) == (2, opt, True, 0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.1))
        self.heads = nn.ModuleDict({"used": nn.Linear(2, 2), "unused": nn.Linear(2, 2)})
        self.cell, self.scale, self.epoch, self.calls = nn.LeakyReLU(), 2.0, 0, 0

    def forward(self, x):
        self.calls += 1
        rows = scan(lambda carry, row: (carry, self.cell(row)), None, self.body(x))[1]
        return self.heads["used"](rows) * self.scale

    def rescale(self, scale):
        self.scale = scale + 0 * self.epoch


def run_of(m, compiled):
    b = builder()
    g = b.build(m(b.input("x")))
    run = g.compile() if compiled else g.forward
    return lambda: run(np.eye(2))


@COMPILED
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m: setattr(m.body[2], "p", 0.5), "body.2.p"),
        (lambda m: setattr(m.body[1], "momentum", 0.5), "body.1.momentum"),
        (lambda m: setattr(m.body[0], "weight", Parameter(np.eye(2))), "body.0.weight"),
        (lambda m: setattr(m.cell, "negative_slope", 0.5), "cell.negative_slope"),
        (lambda m: m.heads.update({"used": nn.Tanh()}), "heads.used"),
        (lambda m: m.body.append(nn.Tanh()), "body.3"),
        (lambda m: m.body.pop(), "body.2"),
        (lambda m: m.rescale(3), "Net.scale"),
    ],
)
def test_a_graph_tells_of_a_change_to_its_modules_that_it_cannot_follow(change, name, compiled):
    run = run_of(m := Net(), compiled)
    run(), run()
    change(m)
    for _ in range(2):
        with pytest.raises(GraphError, match=f"{name} was changed after this graph was built"):
            run()
    run_of(m, compiled)()
    with pytest.warns(UserWarning, match=f"{name} was changed"):
        run()
    run()


@COMPILED
def test_other_changes_to_a_module_do_not_disturb_its_graph(compiled):
    run = run_of(m := Net(), compiled)
    m.rescale(2.0)
    m.epoch, m.heads["unused"], m.body[0].name = 1, nn.Tanh(), "first"
    m.body[2].p = 0.5
    m.body[2].p = 0.1
    m.body[1].running_mean = np.ones(2)
    m(ops.zeros((2, 2)))
    assert run().shape == (2, 2)
