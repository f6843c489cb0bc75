"""Bad use of an optimizer names the cause, and changes nothing."""

import math

import numpy as np
import pytest
from support.models import (
    Cube,
    assert_same_bits,
    builder,
    tiny_mlp,
)
from support.optimizers import COMPILED, Lion, everything, linear, made

from graph import GraphError, Parameter, ops, optim


def failing(p, grad, state, hyper):
    raise ZeroDivisionError("mine")


@COMPILED
@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (lambda p, g, s, h: (p, {}), GraphError, r"keys \[\], but init_state gives \['m'\]"),
        (lambda p, g, s, h: (p, s | {"v": g}), GraphError, r"keys \['m', 'v'\]"),
        (lambda p, g, s, h: (p[:1], s), GraphError, r"parameter has shape \(2,\).* has \(1,\)"),
        (lambda p, g, s, h: (p, {"m": 0}), GraphError, r"state 'm' has shape \(2,\).* has \(\)"),
        (lambda p, g, s, h: (p, {"m": g}), GraphError, "'m' is int64.* is float32: use astype"),
        (lambda p, g, s, h: (p, {"m": None}), GraphError, "state 'm'.* None"),
        (lambda p, g, s, h: p, GraphError, "a pair"),
        (lambda p, g, s, h: (p, [g]), GraphError, "must be a dict"),
        (lambda p, g, s, h: (p + np.ones(3), s), GraphError, "add: shapes"),
        (lambda p, g, s, h: (p + Parameter([1], "other"), s), GraphError, "Parameter other"),
        (lambda p, g, s, h: (p + builder().input("x"), s), GraphError, "Input x"),
        (lambda p, g, s, h: (builder().add(Cube(), p), s), GraphError, "custom node"),
        (lambda p, g, s, h: (ops.dropout(p, 0.5), s), GraphError, "random"),
        (lambda p, g, s, h: (p * math.sqrt(h["lr"]), s), TypeError, r'hyper\["lr"\] is symbolic'),
        (lambda p, g, s, h: (p if h["step"] > 1 else g, s), GraphError, "ops.where"),
        (failing, ZeroDivisionError, "mine"),
    ],
)
def test_a_bad_update_names_the_cause_and_changes_nothing(update, error, message, compiled):
    def second_only(p, grad, state, hyper):
        return update(p, grad, state, hyper) if p.name == "b" else (p + 1, state)

    params = [Parameter([1, 2], name) for name in "ab"]
    opt = made(second_only, lambda p: {"m": np.zeros(2, int)}, params, lr=1)
    step, before = linear(opt, compiled), everything(opt)
    for _ in range(2):
        with pytest.raises(error, match=message) as caught:
            step(*np.ones((2, 2), "f"))
        assert "Mine.update of 'b'" in caught.exconly() + str(vars(caught.value))
    assert_same_bits(everything(opt), before)


def test_a_value_of_an_earlier_call_is_refused():
    seen = []
    opt = made(
        lambda p, g, s, h: (seen.append(g) or p - seen[0], s), params=[Parameter(1), Parameter(2)]
    )
    with pytest.raises(GraphError, match="not one of this call's arguments"):
        linear(opt, True)(1.0, 1.0)


@COMPILED
def test_a_bad_index_in_an_update_changes_nothing(compiled):
    def update(p, grad, state, hyper):
        at = (hyper["step"] - 1).reshape(1)
        return p + ops.take_along_axis(state["table"], at, 0), {"table": state["table"] + 1}

    params = [Parameter(np.zeros(n)) for n in (1, 9, 3)]
    opt = made(update, lambda p: {"table": np.arange(p.shape[0]) * 10.0}, params[1:])
    opts, grads = [optim.SGD(params[:1]), opt], [np.ones(p.shape) for p in params]
    step = linear(opts if compiled else opt, compiled)
    for _ in range(3):
        step(*grads[not compiled :])
    assert params[2].data.tolist() == [33] * 3
    before = everything(opts)
    with pytest.raises(GraphError, match="index 3 is out of range"):
        step(*grads[not compiled :])
    assert_same_bits(everything(opts), before)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [(None, "a dict of arrays"), ({"step": 0}, '"step" is taken'), ({"m": "a"}, "'m' has dtype")],
)
def test_a_bad_init_state(arrays, message):
    opt = made(failing, lambda p: arrays, [Parameter([1], "w")])
    with pytest.raises(GraphError, match=f"Mine.init_state of 'w': .*{message}"):
        linear(opt, True)


def test_a_misspelt_argument_is_refused():
    with pytest.raises(GraphError, match="Lion takes no argument 'max_norm'"):
        Lion([Parameter([1])], max_norm=1)


def test_bad_lists_of_optimizers():
    g = tiny_mlp()
    whole, part = Lion(g.parameters()), optim.SGD(g.parameters()[1:])
    for opts, message in [
        ([whole, part], "'first.bias' is in two"),
        ([], "expected an optimizer"),
        ([whole, None], "expected an optimizer"),
        ([part, Lion([Parameter([1])])], "Lion holds none"),
    ]:
        with pytest.raises(GraphError, match=message):
            g.compile(opts)


def test_an_optimizer_need_not_have_lr():
    with pytest.raises(GraphError, match='Mine has no option "lr"'):
        made(failing, params=[Parameter([1])]).lr = 1
