"""The optimizers take what PyTorch's take, and do the same with it."""

import inspect

import numpy as np
import pytest
from support.models import assert_same_bits, builder, uncompiled_step

from graph import GraphError, Parameter, ops, optim


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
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
}


def grouped(kind, params):
    parts = params[:2], params[2], params[3:]
    return [{"params": part, **own} for part, own in zip(parts, GROUPS[kind])] + [{"params": []}]


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize("kind", GROUPS)
def test_groups_with_a_schedule_follow_pytorch(torch, kind, engine):
    rng = np.random.default_rng(0)
    starts = [rng.normal(size=n) for n in (37, 5, 1, 70)]
    slopes = [[rng.normal(size=x.shape) / 2**i for x in starts] for i in range(8)]

    def run(opt, step):
        for grads in slopes:
            step(*grads)
            for group in opt.param_groups:
                group["lr"] *= 0.9

    def ours(compiled):
        b, params = builder(engine), [Parameter(x) for x in starts]
        g = b.build(sum(ops.sum(p * b.input(f"x{i}")) for i, p in enumerate(params)))
        opt = getattr(optim, kind)(grouped(kind, params), 0.05, fused=True, max_grad_norm=4.0)
        step = g.compile(opt) if compiled else uncompiled_step(g, opt)
        run(opt, lambda *grads: step(**{f"x{i}": grad for i, grad in enumerate(grads)}))
        assert opt.param_groups[1]["name"] == "head"
        return [p.data for p in params]

    twins = [torch.tensor(x) for x in starts]
    theirs = getattr(torch.optim, kind)(grouped(kind, twins), 0.05)

    def their_step(*grads):
        for twin, grad in zip(twins, grads):
            twin.grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_norm_(twins, 4.0)
        theirs.step()

    run(theirs, their_step)
    assert_same_bits(ours(True), ours(False))
    for found, twin in zip(ours(True), twins):
        np.testing.assert_allclose(found, twin, 1e-12)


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
    [("lr", -1, "lr must be"), ("betas", (0, 0), "betas is fixed"), ("params", [], "is fixed")],
)
def test_a_change_that_would_have_no_effect_is_refused(key, value, message):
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
        (lambda p: [{"params": p, "differentiable": True}], "differentiable"),
    ],
)
def test_bad_groups(params, message):
    with pytest.raises(GraphError, match=message):
        optim.AdamW(params(Parameter([1])))
