"""Run by test_mpi.py under `mpiexec -n 2`. Each function is one check, made on both ranks."""

from contextlib import nullcontext

import numpy as np
import pytest
from mpi4py import MPI
from support.models import (
    Cube,
    assert_same_bits,
    builder,
    images,
    rows,
    statistics,
    tiny_cnn,
    tiny_gpt,
    tiny_mlp,
    tokens,
    weights,
)
from support.nonfinite import poisoned, stateful
from support.optimizers import Factored, Lion, everything

from graph import GraphError, Parameter, Step, ops, optim
from graph.compile.group import StepGroup
from graph.distributed import Ranks

comm = MPI.COMM_WORLD
rank = comm.Get_rank()


def assert_alike(g):
    assert_same_bits(*comm.allgather(weights(g)))


def follows_one_process_on_the_whole_batch():
    for accumulate in (1, 2):
        g, alone = tiny_gpt(dtype="float64"), tiny_gpt(dtype="float64")
        for p in g.parameters():
            p.data += rank  # the broadcast must undo this
        opts = [optim.SGD(m.parameters(), 0.1, 0.9, max_grad_norm=0.5) for m in (g, alone)]
        step = g.compile(opts[0], accumulate=accumulate, comm=comm)
        whole = alone.compile(opts[1], accumulate=accumulate)
        for i in range(6):
            batch = tokens(i, batch=4)
            loss = step(**{name: ids[rank::2] for name, ids in batch.items()})
            np.testing.assert_allclose(comm.allreduce(float(loss)) / 2, whole(**batch), 1e-12)
        assert_alike(g)
        for ours, expected in zip(weights(g), weights(alone)):
            np.testing.assert_allclose(ours, expected, 1e-10, 1e-13)


def several_optimizers_of_a_users_own():
    def make(g):
        return [Factored(g.parameters()[::2], max_grad_norm=0.5), Lion(g.parameters()[1::2], 0.01)]

    g, alone = tiny_mlp(), tiny_mlp()
    opts, twins = make(g), make(alone)
    for state in opts[0].moments() * rank:
        state.write(1)  # the broadcast must undo this
    step, whole = g.compile(opts, comm=comm), alone.compile(twins, accumulate=2)
    for i in range(3):
        step(**rows(2 * i + rank))
        whole(**rows(2 * i))
        whole(**rows(2 * i + 1))
    opts[1].param_groups[0]["beta"] = 0.5 * rank
    with pytest.raises(GraphError, match="disagree"):
        step(**rows(0))
    assert_same_bits(everything(opts), everything(twins))


def draws_its_own_dropout_masks():
    w = Parameter(np.ones(64))
    dropped = ops.dropout(w, 0.5)
    g = builder().build(ops.sum(dropped), dropped)
    masks = comm.allgather(g.compile(optim.AdamW([w]), comm=comm)()[1])
    assert (masks[0] != masks[1]).any()
    assert_alike(g)


def running_statistics_follow_rank_zero():
    for accumulate in (1, 2):
        g, alone = tiny_cnn(), tiny_cnn()
        step = g.compile(optim.SGD(g.parameters(), 0.1), accumulate=accumulate, comm=comm)
        for i in range(accumulate):
            step(**images(2 * i + rank))
            alone.forward(**images(2 * i))
        assert_same_bits(statistics(g), statistics(alone))
        assert_alike(g)


def an_error_on_one_rank_is_an_error_on_all():
    def run(fails):
        g = tiny_mlp(Cube)
        step = g.compile(optim.AdamW(g.parameters()), accumulate=2, comm=comm)
        for i in range(4):
            good = rows(2 * i + rank)
            for bad in [good | {"y": good["y"] + 3}, good | {"x": good["x"].T}, {}] * fails:
                with pytest.raises(GraphError, match="rank 1 failed" if rank == 0 else None):
                    step(**(bad if rank == 1 else good))
            step(**good)
        assert_alike(g)
        return weights(g)

    assert_same_bits(run(True), run(False))


def ranks_that_differ_are_told_so():
    g = tiny_gpt(layers=1 + rank)
    with pytest.raises(GraphError, match="disagree"):
        g.compile(optim.SGD(g.parameters()), comm=comm)
    with pytest.raises(GraphError, match="accumulate must"):
        g.compile(optim.SGD(g.parameters()), accumulate=rank, comm=comm)
    g = tiny_mlp()
    exempt = g.parameters()[:rank]
    for options in [{"lr": rank}, {"weight_decay": rank}, {"maximize": rank}, {"no_decay": exempt}]:
        with pytest.raises(GraphError, match="disagree"):
            g.compile(optim.SGD(g.parameters(), **options), comm=comm)(**rows(0))
    assert_alike(g)


def ranks_that_freeze_different_layers_of_one_size_are_told_so():
    params = [Parameter(np.ones(3), requires_grad=i == rank) for i in range(2)]
    g = builder().build(ops.sum(params[0] * params[1]))
    with pytest.raises(GraphError, match="disagree"):
        g.compile(optim.SGD(params), comm=comm)()


def all_skip_or_raise_together():
    for choice in ("skip", "raise"):
        g, step, state = stateful("native", accumulate=2, on_nonfinite=choice, comm=comm)
        before = state()
        for end in (lambda step=step: step(**rows(rank)), step.flush):
            step(**(poisoned if rank else rows)(0))
            raises = pytest.raises(GraphError, match="gradients are not finite")
            with raises if choice == "raise" else nullcontext():
                end()
            assert_same_bits(state(), before)
        step(**rows(rank))
        with pytest.raises(GraphError, match="disagree"):
            step.flush() if rank else step(**rows(0))
        step.flush()
        assert step.skipped == 2 and (weights(g)[0] != before[0]).any()
        assert_same_bits(*comm.allgather([*state(), np.array(step.grad_norm)]))


def a_parameter_that_any_rank_reaches_is_updated():
    def make(ranks=None, **options):
        b, params = builder(), [Parameter(np.full(3, i + 1.0)) for i in range(4)]
        graphs = [b.build(ops.sum(params[0] * head * head)) for head in params[1:3]]
        opt = optim.AdamW(params, 0.1, weight_decay=0.5, max_grad_norm=1.0)
        group = StepGroup(graphs[0].engine, opt, replicas=ranks, **options)
        return opt, group, [Step(g, group) for g in graphs]

    (opt, group, steps), (twin, alone, whole) = make(Ranks(comm), accumulate=2), make(accumulate=4)
    for window in [
        [(0, 1), (0, 1)],
        [(0, 0), (0, 1)],
        [(1, 1), (1, 1)],
        [(1, 0)],
        [(0, 1), (0, 1)],
    ]:
        for choices in window:
            steps[choices[rank]]()
            for choice in choices:
                whole[choice]()
        group.flush()
        alone.flush()
        for ours, expected in zip(everything(opt), everything(twin)):
            np.testing.assert_allclose(ours, expected, 1e-12)


if __name__ == "__main__":
    follows_one_process_on_the_whole_batch()
    several_optimizers_of_a_users_own()
    draws_its_own_dropout_masks()
    running_statistics_follow_rank_zero()
    an_error_on_one_rank_is_an_error_on_all()
    ranks_that_differ_are_told_so()
    ranks_that_freeze_different_layers_of_one_size_are_told_so()
    all_skip_or_raise_together()
    a_parameter_that_any_rank_reaches_is_updated()
    print("checked")
