"""Optimizers that are `init_state` and `update` alone."""

import copy
import pickle

import numpy as np
import pytest
from support.models import (
    assert_clean,
    assert_same_bits,
    builder,
    rows,
    tiny_gpt,
    tiny_mlp,
    tokens,
    uncompiled_step,
)
from support.optimizers import COMPILED, Factored, Lion, everything, linear, made
from support.primitives import PrimitiveEngine

from graph import BudgetError, Parameter, ops, optim


@COMPILED
@pytest.mark.parametrize("engine", ["native", "numpy", PrimitiveEngine])
def test_lion_has_the_bits_of_numpy_under_a_schedule(engine, compiled):
    rng = np.random.default_rng(0)
    ps = [rng.normal(size=shape).astype(t) for shape, t in [((5, 1201), "f"), ((), "d"), (0, "f")]]
    ms = [np.zeros_like(p) for p in ps]
    opt = Lion([Parameter(p) for p in ps])
    step, plans = linear(opt, compiled, engine), set()
    for lr, beta in (0, 0.9), (0.1, 0.9), (0.05, 0), (1, 0.3):
        opt.lr, opt.param_groups[0]["beta"] = lr, beta
        grads = [rng.normal(size=p.shape).astype(p.dtype) for p in ps]
        step(*grads)
        ms = [beta * m + (1 - beta) * grad for m, grad in zip(ms, grads)]
        ps = [p - lr * np.sign(m) for p, m in zip(ps, ms)]
        plans.add(compiled and step.plan)
    assert_same_bits([p.data for p in opt.params], ps)
    assert_same_bits([opt.state[p]["m"].read() for p in opt.params], ms)
    assert len(plans) == 1


@pytest.mark.parametrize("kind", [Lion, Factored])
def test_a_budget_and_compiling_change_no_bit(kind):
    def trained(make_step):
        g = tiny_gpt(layers=1)
        opt = kind(g.parameters(), 0.01, max_grad_norm=0.5, no_decay=lambda p: len(p.shape) < 2)
        step = make_step(g, opt)
        for i in range(3):
            step(**tokens(i))
        assert_clean(g.arena)
        return everything(opt)

    def lean(g, opt):
        with pytest.raises(BudgetError) as caught:
            g.compile(opt, memory_budget=1)(**tokens(0))
        return g.compile(opt, memory_budget=caught.value.least_bytes)

    assert_same_bits(trained(lean), trained(uncompiled_step))


def test_accumulation_and_clipping_come_before_the_update():
    w = Parameter(np.zeros(2))
    opt = made(lambda p, g, s, h: (p + g * h["step"], s), params=[w], max_grad_norm=1)
    step = linear(opt, True, accumulate=2)
    for grad in [6, 0], [0, 8], [0.2, 0], [0, 0]:
        step(np.array(grad, float))
    np.testing.assert_allclose(w.data, [0.6 + 0.2, 0.8], 1e-6)


@COMPILED
def test_groups_no_decay_and_parameters_without_a_gradient(compiled):
    a, exempt, frozen, _ = params = [Parameter(np.ones(()), name) for name in "abcd"]

    def update(p, grad, state, hyper):
        return p + hyper["step"] * hyper["lr"] + hyper["weight_decay"], state

    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 100}]
    opt = made(update, params=groups, lr=10, weight_decay=0.5, no_decay=["b"])
    g = builder().build(a + exempt + frozen)
    step = g.compile(opt) if compiled else uncompiled_step(g, opt)
    for trains in False, False, False, True:
        frozen.requires_grad = trains
        step()
    assert [p.data for p in params] == [103, 101, 101.5, 1]
    assert [opt.state[p]["step"].read() for p in params] == [4, 4, 1, 0]


def test_options_are_float64_among_themselves_and_never_widen():
    def update(p, grad, state, hyper):
        assert (p.shape, p.dtype, p.name, grad.shape) == ((3,), np.float32, "w", (3,))
        assert (state["exact"].shape, state["exact"].dtype) == ((2,), np.float64)
        small = [1 - hyper["beta"] ** hyper["step"], 1 / (2 + hyper["step"])]
        exact = ops.concatenate([x * np.ones(1) for x in small])
        return p * small[1], {"exact": exact, "narrow": grad * small[1]}

    w, beta = Parameter([1, 5, 7], "w"), 1 - 1e-12
    opt = made(update, lambda p: {"exact": np.zeros(2), "narrow": np.zeros(3)}, [w], beta=beta)
    linear(opt, True)(w.data.copy())
    np.testing.assert_allclose(opt.state[w]["exact"].read(), [1 - beta, 1 / 3], 1e-15)
    assert_same_bits(opt.state[w]["narrow"].read(), w.data.astype(float))
    assert_same_bits(w.data, np.float32([1, 5, 7]) * (1 / 3))


@COMPILED
def test_an_option_that_python_reads_takes_effect_by_a_new_trace(compiled):
    traces = []

    def update(p, grad, state, hyper):
        traces.append(1)
        for _ in range(hyper["times"]):
            p = hyper["function"](p) + {"one": 1, "ten": 10}[hyper["mode"]]
        return p + hyper.get("extra", 0) + (100 if hyper["bonus"] else 0), state

    w = Parameter(np.zeros(()))
    opt = made(update, params=[w], times=1, mode="one", function=abs, bonus=0)
    step, (group,) = linear(opt, compiled), opt.param_groups
    for changes, expected, traced in [
        ({}, 3, 1),
        ({"mode": "ten"}, 30, 2),
        ({"times": 2}, 60, 3),
        ({"bonus": 0.5}, 360, 4),
        ({"bonus": 2, "mode": "ten", "note": "unread"}, 360, 4),
        ({"extra": 1}, 363, 5),
        ({"extra": 2.5}, 367.5, 5),
        ({"function": ops.zeros_like}, 112.5, 6),
    ]:
        group.update(changes)
        w.data = 0
        for _ in range(3):
            step(1.0)
        assert (w.data, len(traces)) == (expected, traced)


HAZARDS = {
    "swap": lambda p, g, a, b: (a, b, p),
    "previous": lambda p, g, a, b: (p - g + a, g, p),
    "unchanged": lambda p, g, a, b: (p, a, a),
    "one value thrice": lambda p, g, a, b: (p + a * b,) * 3,
    "transposed": lambda p, g, a, b: (p.T + g, a.T, b - b.T * p),
    "read after a reduction": lambda p, g, a, b: (p + g, a + (p + g).sum() * p, b - a.mean()),
    "broadcast row": lambda p, g, a, b: (p - p[:1], a + p[:, :1], b[::-1]),
    "products": lambda p, g, a, b: (p @ g / 9, g @ g / 9, a @ b / 9),
    "masks": lambda p, g, a, b: ((p > g) * a + b, (a > 0) * 1.0, b + (p < 0)),
    "long": lambda p, g, a, b: (sum((p * i - a for i in range(30)), b) / 400, b, a + p),
}


@COMPILED
@pytest.mark.parametrize("name", HAZARDS)
def test_every_new_value_comes_of_the_old_ones(name, compiled):
    p, g, a, b = np.random.default_rng(0).normal(size=(4, 50, 50))

    def update(p, grad, state, hyper):
        p, a, b = HAZARDS[name](p, grad, state["a"], state["b"])
        return p, {"b": b, "a": a}

    opt = made(update, lambda _, start={"a": a, "b": b}: start, [Parameter(p)])
    step = linear(opt, compiled)
    for _ in range(3):
        step(g)
        p, a, b = HAZARDS[name](p, g, a, b)
    np.testing.assert_allclose(everything(opt)[:3], [p, a, b], 1e-11, 1e-11)


@pytest.mark.parametrize(
    "make",
    [
        Lion,
        lambda params, **common: optim.Adam(params, amsgrad=True, maximize=True, **common),
        lambda params, **common: optim.RMSprop(params, momentum=0.5, centered=True, **common),
        optim.Adagrad,
        lambda params, **common: made(
            lambda p, g, s, h: (p - ops.where(g * p > 0, g, 0), s), params=params, **common
        ),
    ],
)
def test_elementwise_work_is_one_launch_with_no_temporary(make):
    w, grad = Parameter(np.ones(4096, "f")), np.ones(4096, "f")
    step = linear(make([w], max_grad_norm=1), True)
    step(grad)
    updates = [row for row in step.profile(grad, repeat=1).rows if row.phase == "update"]
    assert sum(row.nbytes >= grad.nbytes for row in updates) == 1
    fused = linear(optim.SGD([w], max_grad_norm=1), True)
    fused(grad)
    assert step.plan.peak_bytes < fused.plan.peak_bytes + 2048


@COMPILED
def test_parameters_share_the_room_for_temporaries(compiled):
    def beyond_gradients(count):
        params = [Parameter(np.eye(32, dtype="f")) for _ in range(count)]
        g, opt = builder().build(sum(ops.sum(p * p) for p in params)), optim.Muon(params)
        step = g.compile(opt) if compiled else uncompiled_step(g, opt)
        for _ in range(3):
            step()
        peak = step.plan.peak_bytes if compiled else g.arena.stats().live_high_water
        return peak - 2 * count * 4096

    assert beyond_gradients(6) <= beyond_gradients(2)


@COMPILED
@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_a_subclass_of_a_fused_optimizer_gets_its_own_update(kind, compiled):
    class Clamped(kind):
        def update(self, p, grad, state, hyper):
            p, state = super().update(p, grad, state, hyper)
            return ops.maximum(p, 0), state

    own, fused = (it([Parameter([0.05, 1])], lr=0.1) for it in (Clamped, kind))
    for opt in own, fused:
        linear(opt, compiled)(np.ones(2, "f"))
    assert fused.params[0].data[0] < 0
    np.testing.assert_allclose(own.params[0].data, fused.params[0].data.clip(0), 1e-6)


def test_several_optimizers_in_one_step_act_as_each_alone():
    def trained(compiled):
        g = tiny_mlp()
        first, second = g.parameters()[::2], g.parameters()[1::2]
        opts = [optim.Muon(first, 0.1), optim.AdamW(second, 0.1, max_grad_norm=0.01)]
        step = g.compile(opts)
        for i in range(3):
            opts[i % 2].lr /= 2
            if compiled:
                step(**rows(i))
            else:
                opts[1].zero_grad()
                uncompiled_step(g, opts[0])(**rows(i))
                opts[1].step()
        return everything(opts)

    assert_same_bits(trained(True), trained(False))


def test_updates_of_the_graph_see_the_weights_before_the_optimizer():
    w, target = Parameter(np.ones(3)), Parameter(np.zeros(3), requires_grad=False)
    builder().build(ops.sum(w), updates={target: w}).compile(Lion([w], lr=1))()
    assert (w.data.tolist(), target.data.tolist()) == ([0] * 3, [1] * 3)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("kind", [Lion, optim.RMSprop, optim.AdamW])
def test_a_copy_goes_on_by_itself(kind, copied):
    def train(opt):
        step = linear(opt, False)
        for _ in range(2):
            opt.lr *= 2
            step(np.ones(2, "f"))
        return everything(opt)

    opt = kind([Parameter([1, 2])])
    train(opt)
    twin = copied(opt)
    assert_same_bits(train(twin), train(opt))
