"""Optimizers and weighted steps, on a device."""

import copy
from functools import partial

import numpy as np
import pytest
from support.models import assert_same_bits, builder, rows, tiny_mlp, uncompiled_step
from support.optimizers import KINDS, Factored, Lion, everything, follows_float32
from support.tables import is_sparse, trained

import graph
from graph import GraphError, Parameter, ops, optim


class FactoredInFloat32(Factored):
    def init_state(self, p):
        state = super().init_state(p)
        return state | {key: np.float32(state[key]) for key in ("rows", "norm")}


OWN_KINDS = KINDS | {"factored": partial(FactoredInFloat32, max_grad_norm=1.0)}


@pytest.mark.parametrize("kind", OWN_KINDS)
def test_they_follow_the_native_engine_and_resume(engine, assert_agree, kind, tmp_path):
    def trained(engine, compiled):
        w = Parameter(np.linspace(-1, 2, 15, dtype="f").reshape(3, 5))
        g, opt = builder(engine).build(ops.sum(w * w)), OWN_KINDS[kind]([w], 0.1)
        step = g.compile(opt) if compiled else uncompiled_step(g, opt)
        for turn in range(4):
            group = opt.param_groups[0]
            group.update(dict.fromkeys({"lr", "weight_decay"} & set(group), 0.1 / (1 + turn)))
            if turn == 2 and compiled:
                graph.save(tmp_path / "run", g, opt)
                step()
                graph.load(tmp_path / "run", g, opt)
            step()
        return everything(opt)

    assert_same_bits(found := trained(engine, True), trained(engine, False))
    assert_agree(found, trained("native", False))


@pytest.mark.parametrize("kind", ["amsgrad", "momentum", "lion"])
def test_a_master_has_the_bits_of_a_float32_parameter(engine, kind):
    follows_float32(KINDS[kind], True, engine)
    follows_float32(KINDS[kind], False, engine)


def test_weighted_calls_go_on_in_a_copy_and_from_a_file(engine, tmp_path):
    b, w = builder(engine), Parameter(np.zeros(2, "f"))
    g, opt = b.build(ops.sum(w * b.input("x", "float32"))), optim.SGD([w], 1)
    step = g.compile(opt, accumulate=2, weight=b.input("n"), on_nonfinite="skip")
    step([4.0, 0], 1)
    with pytest.raises(GraphError, match="weight is negative"):
        step([4.0, 0], -1)
    graph.save(tmp_path / "run", g, opt)
    twin = copy.deepcopy(step)
    step([9.0, 9], 9)
    graph.load(tmp_path / "run", g, opt)
    for each in step, twin:
        each([0, 4.0], 3)
        assert each.optimizer.params[0].state.read().tolist() == [-1, -3]


@pytest.mark.parametrize("kind", [optim.SGD, optim.SparseAdam])
@pytest.mark.parametrize("way", ["replayed", "compiled"])
def test_an_update_of_some_rows_follows_the_cpu(engine, assert_agree, kind, way):
    step, found = trained(kind, way, builder(engine))
    assert_agree(found, trained(kind, "walked")[1])
    assert way != "compiled" or is_sparse(step)


def test_a_flush_applies_the_weighted_calls_that_wait_to_several_optimizers(assert_follows_cpu):
    def run(engine):
        g = tiny_mlp(engine=engine)
        params, inputs = g.parameters(), g.schedule.inputs
        opts = [Lion(params[:2], 0.1), optim.AdamW(params[2:], 0.1, max_grad_norm=0.5)]
        targets = next(it for it in inputs.values() if it.name == "y")
        step = g.compile(opts, accumulate=3, weight=(targets >= 0).sum(), on_nonfinite="raise")
        losses, before = [step(**rows(turn, 2 + turn)) for turn in range(2)], everything(opts)
        step.flush()
        assert step.accumulated == 0 and (everything(opts)[0] != before[0]).all()
        return losses, np.float32(step.grad_norm), everything(opts)

    assert_follows_cpu(run)
