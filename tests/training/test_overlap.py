"""Buckets of gradients are summed over the ranks while backward runs."""

from functools import partial

import numpy as np
import pytest
from support.interrupts import interrupted_at
from support.models import assert_same_bits, tiny_gpt, tokens, weights
from support.optimizers import everything
from support.ranks import batch, layers
from support.thread_ranks import on_ranks

from graph import GraphError, nn, ops, optim
from graph.compile.plan import BudgetError
from graph.distributed import barrier, buckets, communicators, overlap

VOTE = 16, "int64"


@pytest.fixture(autouse=True)
def _a_bucket_for_each_layer(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 100)
    monkeypatch.setattr(overlap, "COST_PER_POLL", 1)


def compiled(g, **options):
    return g.compile(optim.AdamW(g.parameters()), **options)


def after_updates(count):
    step = compiled(layers(), accumulate=2)
    for call in range(2 * count):
        step(**batch(call))
    return everything(step.optimizer)


def sums_in(log):
    """The size of each bucket that has been started."""
    return [size for size, dtype in log if dtype != "int64"][::2]


def started_before_the_first_layer(lag, calls=1, **options):
    def run(comm):
        comm.lag, seen = lag, []
        g = layers(lambda: seen.append(sums_in(comm.log)))
        weight = ops.zeros(()) + 2 if options.get("weighted") else None
        # The biases come last, as when they are spared from decay.
        opt = optim.AdamW(sorted(g.parameters(), key=lambda p: -len(p.shape)))
        step = g.compile(opt, comm=comm, accumulate=calls, weight=weight)
        for call in range(calls):
            step(**batch(call))
        return seen[-1]

    first, second = on_ranks(2, run)
    assert first == second
    return first


@pytest.mark.parametrize("options", [{}, {"calls": 2, "weighted": True}], ids=str)
def test_a_bucket_starts_as_soon_as_it_is_written(options):
    assert started_before_the_first_layer(0, **options) == [27, 72, 72]


def test_polls_between_launches_move_it_on(monkeypatch):
    monkeypatch.setattr(overlap, "COST_PER_POLL", np.inf)
    assert started_before_the_first_layer(3) == []
    monkeypatch.setattr(overlap, "COST_PER_POLL", 1)
    assert started_before_the_first_layer(3)[:1] == [27]


def test_a_small_model_has_one_vote_and_one_sum(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 700)  # what is left over would be too little

    def run(comm):
        step = compiled(layers(), comm=comm)
        comm.log.clear()
        step(**batch(0))
        return len(comm.log), comm.log[0], sums_in(comm.log)

    assert on_ranks(2, run) == [(3, VOTE, [219])] * 2


def test_a_large_model_has_a_bounded_number_of_buckets():
    parameters = [nn.Linear(8, 8, bias=False).weight for _ in range(200)]
    full, rest = buckets.split(parameters)
    assert 16 < len(full) <= 32
    assert [p for bucket in (*full, *rest) for p in bucket] == parameters


def test_ranks_with_other_shapes_and_budgets_sum_the_same_buckets():
    def given(rank):
        return tokens(rank, batch=3 + 5 * rank, time=9 + rank)

    def run(comm):
        g, budget = tiny_gpt(layers=1), None
        with pytest.raises(GraphError) as caught:
            compiled(g, comm=comm, memory_budget=1 if comm.rank else None)(**given(comm.rank))
        if isinstance(caught.value, BudgetError):
            budget = caught.value.least_bytes
        step = compiled(g, comm=comm, memory_budget=budget)
        comm.log.clear()
        step(**given(comm.rank))
        assert bool(step.plan.recomputed) == bool(comm.rank)
        return sums_in(comm.log), weights(g)

    (sums, ours), (other_sums, _) = on_ranks(2, run)
    whole = compiled(alone := tiny_gpt(layers=1), accumulate=2)
    whole(**given(0)), whole(**given(1))
    assert sums == other_sums and len(sums) > 5
    assert_same_bits(ours, weights(alone))


@pytest.mark.parametrize("lag", [None, 0, 2, 100])
@pytest.mark.parametrize("culprits", [{0}, {1}, {0, 1}], ids=str)
def test_an_error_between_two_buckets_is_an_error_on_all(lag, culprits):
    def run(comm):
        comm.lag, errors = lag, []
        step = compiled(layers(lambda: errors and 1 / errors.pop()), comm=comm)
        guilty = comm.rank in culprits
        for update in range(2):
            good = batch(2 * update + comm.rank)
            errors += [0] * guilty
            with pytest.raises(Exception, match="division by zero"):
                step(**good)
            with pytest.raises(GraphError, match="target"):  # before any bucket of its own
                step(**good | {"y": good["y"] + 3 * guilty})
            assert comm.in_flight == 0
            step(**good)
        return everything(step.optimizer)

    assert_same_bits(on_ranks(2, run), [after_updates(2)] * 2)


def test_ctrl_c_anywhere_in_an_exchange_stops_all_ranks_or_none():
    files = overlap.__file__, communicators.__file__, barrier.__file__

    def run(comm):
        comm.lag, outcomes = 1, []
        step = compiled(layers(), comm=comm)
        step(**batch(comm.rank))
        while None not in outcomes:
            call = partial(step, **batch(2 * outcomes.count("returned") + 2 + comm.rank))
            try:
                point = 7 * len(outcomes)
                outcome = bool(call()) if comm.rank else interrupted_at(point, call, True, files)
            except GraphError as error:
                assert "rank 0 failed: KeyboardInterrupt" in str(error)
                outcome = "raised"
            first, second = comm.all_gather(outcome)
            assert (first == "raised") == (second == "raised") and comm.in_flight == 0
            outcomes.append(first)
        return outcomes, everything(step.optimizer)

    (outcomes, first), (_, second) = on_ranks(2, run)
    assert outcomes.count("raised") > 10 and "returned" in outcomes
    assert_same_bits([first, second], [after_updates(outcomes.count("returned") + 2)] * 2)


def test_ranks_with_other_models_sum_nothing():
    def run(comm):
        steps = [compiled(layers(width=width), comm=comm) for width in (8, 9)]
        with pytest.raises(GraphError, match="disagree on which step to run"):
            steps[comm.rank](**batch(0))
        with pytest.raises(GraphError, match="disagree on what they are doing"):
            steps[0].flush() if comm.rank else steps[0](**batch(0))
        return sums_in(comm.log)

    assert on_ranks(2, run) == [[], []]


def test_a_profile_involves_no_other_rank():
    def run(comm):
        step = compiled(layers(), comm=comm)
        comm.log.clear()
        if comm.rank:
            step.profile(**batch(0), repeat=1)
        assert not comm.log
        step(**batch(comm.rank))
        return everything(step.optimizer)

    assert_same_bits(on_ranks(2, run), [after_updates(1)] * 2)
