"""Optimizers on bfloat16 parameters. The oracle is the same optimizer on float32 ones."""

import copy
import pickle

import numpy as np
import pytest
from support.models import assert_same_bits, builder
from support.optimizers import COMPILED, KINDS, everything, follows_float32, linear, made, narrow
from support.primitives import PrimitiveEngine

import graph
from graph import GraphError, Parameter, nn, ops, optim

MASTER = "float32_master"
BOTH = pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop])


@COMPILED
@pytest.mark.parametrize("kind", KINDS)
def test_the_master_has_the_bits_of_a_float32_parameter(kind, compiled):
    follows_float32(KINDS[kind], compiled, "native")


@pytest.mark.parametrize("engine", ["numpy", PrimitiveEngine])
@pytest.mark.parametrize("kind", ["amsgrad", "momentum", "factored"])
def test_so_it_has_on_other_engines(kind, engine):
    follows_float32(KINDS[kind], True, engine)
    follows_float32(KINDS[kind], False, engine)


@COMPILED
def test_a_thousand_small_updates_add_up(compiled):
    p = Parameter(np.ones(1, "bfloat16"))
    step = linear(optim.SGD([p], 2**-12), compiled)
    for _ in range(1024):
        step(np.ones(1, "bfloat16"))
    assert p.data == 0.75


@COMPILED
@BOTH
def test_an_update_starts_from_whatever_was_written(kind, compiled):
    layer = nn.Linear(3, 1, bias=False, dtype="bfloat16")
    p, ones = layer.weight, np.ones((1, 3), "bfloat16")
    step = linear(opt := kind([p], 1e-4, weight_decay=0), compiled)
    for write in [
        lambda: setattr(p, "data", 4 * ones),
        lambda: p.data.fill(-2),
        lambda: layer.load_state_dict({"weight": 8 * ones}),
        lambda: linear(optim.SGD([p], 3), compiled)(ones),
    ]:
        step(ones)
        write()
        written = p.data.astype("float32")
        step(ones)
        moved = written - opt.state[p][MASTER].read()
        assert ((moved > 0) & (moved < 2e-3)).all()
    before, p.data[0, 0] = opt.state[p][MASTER].read(), 1
    opt.lr = 0
    step(ones)
    assert opt.state[p][MASTER].read().tolist() == [[1, *before[0, 1:]]]


def test_init_state_and_update_see_float32():
    p, seen = Parameter(np.full(2, 3, "bfloat16"), "w"), []

    def init_state(given):
        assert given == p and p == given and {p: 1}[given] and given.name == "w"
        return {"a": np.full(given.shape, 0.1, given.dtype), "b": given.data, "c": 0.1}

    def update(p, grad, state, hyper):
        seen.extend(it.dtype for it in (p, grad, *state.values()))
        return p, state

    linear(opt := made(update, init_state, [p]), False)(np.ones(2))
    assert seen == ["float32"] * 5
    assert opt.state[p]["a"].read()[0] == opt.state[p]["c"].read() == np.float32(0.1)
    with pytest.raises(GraphError, match=f'the name "{MASTER}" is taken'):
        made(update, lambda p: {MASTER: 0.0}, [p]).moments()


@COMPILED
@BOTH
def test_a_frozen_parameter_has_no_state_until_it_trains(kind, compiled):
    params, ones = [Parameter(np.ones(2, "bfloat16"), None, it) for it in (True, False)], np.ones(2)
    step = linear(opt := kind(params, 0.1), compiled)
    for trains, count in [(False, None), (False, None), (True, 1), (False, 1), (True, 2)]:
        params[1].requires_grad = trains
        step(ones, ones)
        own = opt.state[params[1]]
        assert own["step"].read() == count if count else own == {}


@BOTH
def test_a_frozen_parameter_that_was_given_a_gradient_is_updated(kind):
    p = Parameter(np.ones(2, "bfloat16"), requires_grad=False)
    opt, p.grad = kind([p], 0.05), np.ones(2)
    for _ in range(3):
        opt.step()
    assert opt.state[p]["step"].read() == 3 and (p.data < 1).all()


def started(kind=optim.AdamW, dtype="bfloat16", frozen=None, **options):
    params = [Parameter(narrow(i, 5).astype(dtype), f"p{i}", i != frozen) for i in range(2)]
    b, opt = builder(), kind(params, 1e-3)
    g = b.build(ops.sum((params[0] + params[1] * 2) * b.input("x")))
    return g, opt, g.compile(opt, **options)


@BOTH
def test_a_copy_and_a_file_go_on_with_the_same_bits(kind, tmp_path):
    g, opt, step = started(kind, accumulate=3)
    for i in range(5):
        step(narrow(i, 5) / 3**i)
    graph.save(tmp_path / "run", g, opt)
    *loaded, resumed = started(kind, accumulate=3)
    graph.load(tmp_path / "run", *loaded)
    twins = [resumed, copy.deepcopy(step), pickle.loads(pickle.dumps(step))]
    for each in step, *twins:
        each(narrow(9, 5))
        assert_same_bits(everything(each.optimizer), everything(opt))


def test_a_file_without_masters_gives_them_its_weights(tmp_path):
    g, opt, step = started(dtype="float32", frozen=1)
    step(narrow(0, 5))
    graph.save(tmp_path / "run", g, opt)
    *loaded, resumed = started(frozen=1)
    graph.load(tmp_path / "run", *loaded)
    step(narrow(1, 5)), resumed(narrow(1, 5))
    trained, frozen = loaded[1].state.values()
    assert_same_bits(trained[MASTER].read(), opt.params[0].data)
    assert frozen == {}


def test_a_file_loads_whichever_parameters_are_frozen(tmp_path):
    runs = started(frozen=0), started(frozen=1)
    runs[0][2](narrow(0, 5)), runs[1][2](narrow(1, 5))
    graph.save(tmp_path / "run", *runs[0][:2])
    graph.load(tmp_path / "run", *runs[1][:2])
    for _, opt, step in runs:
        opt.params[0].requires_grad = opt.params[1].requires_grad = True
        step(narrow(2, 5))
    assert_same_bits(everything(runs[1][1]), everything(runs[0][1]))


@pytest.mark.parametrize("weighted", [False, True])
def test_sums_over_calls_stay_in_float32(weighted):
    results = []
    for dtype in "bfloat16", "float32":
        b, p = builder(), Parameter(np.zeros(50, dtype))
        opt, weight = optim.SGD([p], 1), b.input("n") if weighted else None
        step = b.build(ops.sum(p * b.input("x"))).compile(opt, accumulate=3, weight=weight)
        for i in range(5):
            step(x=narrow(i, 50), **({"n": 257 + i} if weighted else {}))
        step.flush()
        results.append(opt.state[p].get(MASTER, p.state).read())
    assert_same_bits(*results)


@BOTH
def test_a_skipped_update_leaves_the_masters(kind):
    _, opt, step = started(kind, on_nonfinite="skip")
    step(narrow(0, 5))
    before = everything(opt)
    step(np.full(5, np.inf, "bfloat16"))
    assert step.skipped == 1
    assert_same_bits(everything(opt), before)
