"""The optimizers take what PyTorch's take, and do the same with it."""

import inspect

import numpy as np
import pytest
from support.models import assert_same_bits, builder, uncompiled_step

from graph import GraphError, Parameter, ops, optim


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "Adam", "RMSprop", "Adagrad", "Muon"])
def test_the_signature_is_pytorchs_and_two_more(torch, kind):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]
        for cls in (getattr(optim, kind), getattr(torch.optim, kind))
    )
    assert ours[:-2] == theirs
    assert [name for name, *_ in ours[-2:]] == ["max_grad_norm", "no_decay"]


GROUPS = {
    "SGD": [
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
        {"lr": 0.3, "maximize": True, "name": "head"},
        {"momentum": 0.5, "dampening": 0.3},
    ],
    "AdamW": [
        {"amsgrad": True, "betas": (0.8, 0.5)},
        {"lr": 0.3, "maximize": True, "name": "head"},
        {"eps": 1e-2, "weight_decay": 0},
    ],
    "Adam": [
        {"amsgrad": True, "betas": (0.8, 0.5), "weight_decay": 0.1},
        {"lr": 0.3, "maximize": True, "name": "head", "weight_decay": 0.1},
        {"eps": 1e-2, "weight_decay": 0.2, "decoupled_weight_decay": True},
    ],
    "RMSprop": [
        {"momentum": 0.9, "centered": True, "weight_decay": 0.1},
        {"lr": 0.3, "maximize": True, "name": "head"},
        {"alpha": 0.5, "eps": 1e-2},
    ],
    "Adagrad": [
        {"lr_decay": 0.3, "weight_decay": 0.1},
        {"lr": 0.3, "maximize": True, "name": "head"},
        {"eps": 1e-2},
    ],
    "Muon": [
        {"nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"},
        {"lr": 0.3, "name": "head", "eps": 0.5},
        {"momentum": 0.5, "weight_decay": 0, "ns_coefficients": (1.5, -0.5, 0.1)},
    ],
}
COMMON = {"AdamW": {"fused": True}, "Adagrad": {"initial_accumulator_value": 0.3}}


def scaled(option):
    """Its floats, a tenth smaller."""
    if isinstance(option, tuple):
        return tuple(map(scaled, option))
    return option * 0.9 if isinstance(option, float) else option


def grouped(kind, params):
    parts = params[:2], params[2], params[3:]
    return [{"params": part, **own} for part, own in zip(parts, GROUPS[kind])] + [{"params": []}]


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize("kind", GROUPS)
def test_groups_with_a_schedule_follow_pytorch(torch, kind, engine, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # as Muon asks for
    rng, common = np.random.default_rng(0), COMMON.get(kind, {})
    starts = [rng.normal(size=n) for n in ((37, 2), (2, 5), (1, 1), (10, 7))]
    slopes = [[rng.normal(size=x.shape) / 2**i for x in starts] for i in range(8)]

    def run(opt, step):
        for grads in slopes:
            step(*grads)
            for group in opt.param_groups:
                group.update({key: scaled(it) for key, it in group.items() if key != "params"})

    def ours(compiled):
        b, params = builder(engine), [Parameter(x) for x in starts]
        g = b.build(sum(ops.sum(p * b.input(f"x{i}")) for i, p in enumerate(params)))
        opt = getattr(optim, kind)(grouped(kind, params), 0.05, max_grad_norm=4.0, **common)
        step = g.compile(opt) if compiled else uncompiled_step(g, opt)
        run(opt, lambda *grads: step(**{f"x{i}": grad for i, grad in enumerate(grads)}))
        assert opt.param_groups[1]["name"] == "head"
        return [p.data for p in params]

    twins = [torch.tensor(x) for x in starts]
    theirs = getattr(torch.optim, kind)(grouped(kind, twins), 0.05, **common)

    def their_step(*grads):
        for twin, grad in zip(twins, grads):
            twin.grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_norm_(twins, 4.0)
        theirs.step()

    run(theirs, their_step)
    assert_same_bits(compiled := ours(True), ours(False))
    for found, twin in zip(compiled, twins):
        np.testing.assert_allclose(found, twin, 1e-12)


@pytest.mark.parametrize("kind", ["Adam", "RMSprop", "Adagrad", "Muon"])
def test_the_defaults_follow_pytorch_in_float32(torch, kind):
    rng = np.random.default_rng(0)
    w, twin = Parameter(np.zeros((12, 20), "f")), torch.zeros(12, 20)
    ours, theirs = getattr(optim, kind)([w]), getattr(torch.optim, kind)([twin])
    for grad in rng.normal(size=(6, 12, 20)).astype("f"):
        w.grad, twin.grad = grad, torch.tensor(grad)
        ours.step()
        theirs.step()
    share = 0.03 if kind == "Muon" else 1e-6  # PyTorch's Muon works in bfloat16
    assert np.linalg.norm(w.data - twin.numpy()) < share * np.linalg.norm(w.data)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("SGD", {"maximize": True}),
        ("AdamW", {"amsgrad": True, "betas": [0.5, 0.1]}),
        ("Adam", {"weight_decay": 0.5, "decoupled_weight_decay": True}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
    ],
)
def test_a_changed_option_takes_effect_with_any_state_that_it_needs(kind, changes, compiled):
    def trained(early, late):
        b, w = builder(), Parameter(np.ones(3))
        g = b.build(ops.sum(w * b.input("x")))
        opt = getattr(optim, kind)([w], lr=0.0, **early)
        step = g.compile(opt) if compiled else uncompiled_step(g, opt)
        w.data = np.zeros(3)
        for _ in range(3):
            step(x=np.zeros(3))
        opt.param_groups[0].update(late, lr=0.1)
        for i in range(3):
            step(x=np.arange(3.0) / 10**i)
        return [w.data, *(state.read() for state in opt.moments())]

    assert_same_bits(trained({}, changes), trained(changes, {}))
    assert (trained({}, changes)[0] != trained({}, {})[0]).any()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("Adam", {"betas": 0.9}, "a pair"),
        ("RMSprop", {"alpha": -1}, "alpha must be"),
        ("Adagrad", {"lr_decay": "x"}, "lr_decay must be"),
        ("Muon", {"ns_steps": 2.5}, "ns_steps must be"),
        ("Muon", {"ns_coefficients": (1, 2)}, "three numbers"),
        ("Muon", {"adjust_lr_fn": "other"}, "adjust_lr_fn must be"),
        ("Muon", {"params": [Parameter([1], "bias")]}, r"'bias' has shape \(1,\)"),
    ],
)
def test_bad_options(kind, options, message):
    with pytest.raises(GraphError, match=message):
        getattr(optim, kind)(**{"params": [Parameter([[1]])]} | options)


def test_lr_speaks_for_groups_only_while_they_agree():
    opt = optim.SGD([{"params": Parameter([1])}, {"params": Parameter([2]), "weight_decay": 1}])
    opt.lr = np.array(0.5)
    assert [group["lr"] for group in opt.param_groups] == [opt.lr] * 2 == [0.5, 0.5]
    opt.param_groups[1]["lr"] = 0.25
    for use in (lambda: opt.lr, lambda: setattr(opt, "lr", 1)):
        with pytest.raises(GraphError, match=r"different learning rates, \[0.5, 0.25\]"):
            use()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("lr", -1, "lr must be"), ("betas", (0, 1), "below 1"), ("params", [], "is fixed")],
)
def test_a_bad_change_is_refused(key, value, message):
    (group,) = optim.AdamW([Parameter([1])]).param_groups
    before = group[key]
    with pytest.raises(GraphError, match=message):
        group[key] = value
    assert group[key] is before


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (lambda p: {p}, "not a set"),
        (lambda p: {"params": [p]}, "not a dict"),
        (lambda p: [{"params": {p}}], "not a set"),
        (lambda p: [p, {"params": []}], "not dict"),
        (lambda p: [{"lr": 1}], 'needs "params"'),
        (lambda p: [{"params": p}, {"params": p}], "only once"),
        (lambda p: [{"params": p, "eps": -1}], "eps must be"),
        (lambda p: [{"params": p, "max_grad_norm": 1}], "not of a group"),
        (lambda p: [{"params": p, "step": 1}], "counts the updates"),
        (lambda p: [{"params": p, "decoupled_weight_decay": False}], "use Adam"),
        (lambda p: [{"params": p, "differentiable": True}], "differentiable"),
    ],
)
def test_bad_groups(params, message):
    with pytest.raises(GraphError, match=message):
        optim.AdamW(params(Parameter([1])))
