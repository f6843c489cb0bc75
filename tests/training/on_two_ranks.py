"""Run by test_mpi.py under `mpiexec -n 2`. Each function is one check, made on both ranks."""

import copy
import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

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

import graph
from graph import GraphError, Parameter, Step, nn, ops, optim
from graph.compile.step.group import StepGroup
from graph.distributed import buckets, communicators
from graph.distributed.ranks import Ranks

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


def any_other_difference_is_named():
    def make(swapped=False, **options):
        layers = [nn.Linear(2, 2), nn.Linear(2, 2)][:: -1 if swapped else 1]
        b, drop = builder(), nn.Dropout(0.5)
        g = b.build(drop(layers[1](layers[0](b.input("x")))).sum())
        params = g.parameters()[:: -1 if options.pop("backwards", False) else 1]
        opt = optim.AdamW([p for p in params if len(p.shape) == 2])
        weight = g.outputs[0] if options.pop("weighted", False) else None
        return g, drop, opt, g.compile(opt, comm=comm, weight=weight, **{"accumulate": 3} | options)

    for options, what in [
        ({"swapped": rank}, "the order in which layers with no names"),
        ({"backwards": rank}, "the optimizer's parameters"),
        ({"accumulate": 1 + rank}, "accumulate: rank 0 has 1, and rank 1 has 2"),
        ({"weighted": rank}, "whether there is a weight"),
    ]:
        with pytest.raises(GraphError, match=f"disagree on {what}"):
            make(**options)

    x, (g, drop, opt, step), other = np.ones((1, 2)), make(), make()[-1]
    w, state = opt.params[0], opt.state[opt.params[0]]["exp_avg"]
    for change, undo, what in [
        (drop.eval, drop.train, "the modules that are in evaluation"),
        (partial(setattr, g, "training", False), partial(setattr, g, "training", True), "g.tr"),
        (partial(setattr, opt, "eps", 1), partial(setattr, opt, "eps", 1e-8), "the optimizer or"),
        (step.drop_accumulated, step.drop_accumulated, "how many calls are waiting"),
        (partial(setattr, w, "data", w.data + 1), partial(setattr, w, "data", w.data + 0), "the v"),
        (lambda: (state.write(1), setattr(w, "data", w.data)), partial(state.write, 0), "the val"),
    ]:
        step(x)
        change() if rank else None
        for _ in range(2):
            with pytest.raises(GraphError, match=f"disagree on {what}"):
                step(x)
        undo()
        step.drop_accumulated()
    for call, what in [
        (partial(other, x), "which step to run"),
        (step.flush, "what they are doing: .*'flushing a step'"),
    ]:
        with pytest.raises(GraphError, match=f"disagree on {what}"):
            call() if rank else step(x)
    step.flush()
    with pytest.raises(GraphError, match="a step with comm cannot be copied"):
        copy.deepcopy(step)


def the_mean_by_weight_is_that_of_all_ranks_tokens():
    for accumulate, calls in [
        (1, [[0], [1, 1, 1]]),
        (2, [[0], [1], [], [1, 1]]),
        (3, [[], [0, 1, 1, 1]]),
    ]:
        b, w = builder(), Parameter(np.zeros(2, "float32"))
        y = b.input("y", "int64")
        g = b.build(ops.cross_entropy(w + ops.zeros((y.shape[0], 2)), y))
        step = g.compile(optim.SGD([w], 1), accumulate=accumulate, weight=y.shape[0], comm=comm)
        for targets in calls[rank::2]:
            step(targets)
        step.flush()
        assert w.data.tolist() == [-0.25, 0.25]


def each_rank_resumes_its_own_waiting_calls(folder):
    def start():
        g = tiny_mlp()
        opt = optim.AdamW(g.parameters())
        return g, opt, g.compile(opt, accumulate=2, comm=comm)

    g, opt, step = start()
    step(**rows(rank))
    with pytest.warns(RuntimeWarning, match="each rank has waiting calls of its own"):
        graph.save(f"{folder}/{rank}", g, opt)
    step(**rows(2 + rank))
    twin, opt, step = start()
    graph.load(f"{folder}/{rank}", twin, opt)
    step(**rows(2 + rank))
    assert_same_bits(weights(twin), weights(g))
    graph.load(f"{folder}/0", twin, opt)
    with pytest.warns(RuntimeWarning, match="waiting on another rank") if rank else nullcontext():
        step(**rows(2 + rank))
    assert_alike(twin)


def long_messages_go_in_pieces():
    class Limited(MPI.Intracomm):
        """Stands for a library whose counts end at 64 bytes, and not at 2**31 items."""

        def Bcast(self, array):
            assert array.nbytes <= 64
            super().Bcast(array)

    def trained(comm):
        g = tiny_mlp()
        g.parameters()[0].data += rank
        g.compile(optim.AdamW(g.parameters()), comm=comm)(**rows(rank))
        return weights(g)

    assert communicators.PIECE_BYTES < 2**31
    with mock.patch.object(communicators, "PIECE_BYTES", 64):
        in_pieces = trained(Limited(comm))
    assert_same_bits(in_pieces, trained(comm))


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
    any_other_difference_is_named()
    the_mean_by_weight_is_that_of_all_ranks_tokens()
    each_rank_resumes_its_own_waiting_calls(sys.argv[1])
    long_messages_go_in_pieces()
    all_skip_or_raise_together()
    a_parameter_that_any_rank_reaches_is_updated()
    buckets.BUCKET_BYTES = 8
    an_error_on_one_rank_is_an_error_on_all()
    all_skip_or_raise_together()
    a_parameter_that_any_rank_reaches_is_updated()
    print("checked")
