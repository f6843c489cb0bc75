"""N ranks give the bits of one process with accumulate=N. The ranks here are threads."""

import numpy as np
import pytest
from support.models import assert_same_bits, builder, images, tiny_cnn
from support.ranks import assert_equals_accumulation, batch, model
from support.thread_ranks import on_ranks

from graph import Parameter, Step, ops, optim
from graph.compile.step.group import StepGroup
from graph.distributed import buckets, communicators
from graph.distributed.ranks import Ranks


@pytest.fixture(autouse=True, params=[buckets.BUCKET_BYTES, 8], ids=["one bucket", "many"])
def _small_messages(request, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", request.param)
    monkeypatch.setattr(communicators, "PIECE_BYTES", 100)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        *[(size, {}) for size in (1, 2, 3, 4)],
        (3, {"dtype": "bfloat16"}),
        (3, {"dtype": "bfloat16", "weighted": True}),
        (4, {"dtype": "float64", "weighted": True}),
        (3, {"engine": "numpy"}),
    ],
    ids=str,
)
def test_ranks_equal_accumulation(size, options):
    on_ranks(size, lambda comm: assert_equals_accumulation(comm, comm.rank, size, **options))


def test_they_skip_the_same_updates():
    def spoiled(call):
        return batch(call) | ({"x": batch(call)["x"] * np.nan} if call == 4 else {})

    def run(comm):
        return assert_equals_accumulation(comm, comm.rank, 3, spoiled, on_nonfinite="skip").skipped

    assert on_ranks(3, run) == [1, 1, 1]


def test_running_statistics_do_not_reach_the_weights():
    def trained(turns, **options):
        g = tiny_cnn()
        step = g.compile(opt := optim.SGD(g.parameters(), 0.1), **options)
        for call in [3 * update + turn for update in range(2) for turn in turns]:
            step(**images(call))
        return [p.data for p in opt.params if p.requires_grad]

    found = on_ranks(3, lambda comm: trained([comm.rank], comm=comm))
    assert_same_bits(found, [trained(range(3), accumulate=3)] * 3)


def test_each_rank_sums_its_own_calls_first():
    grads = np.random.default_rng(0).normal(size=(3, 2, 50)).astype("float32")

    def run(comm):
        b, w = builder(), Parameter(np.zeros(50, "float32"))
        g = b.build(ops.sum(w * b.input("x")))
        step = g.compile(optim.SGD([w], 1), accumulate=2, comm=comm)
        for grad in grads[comm.rank]:
            step(grad)
        return w.data

    a, b, c = grads[:, 0] + grads[:, 1]
    assert_same_bits(on_ranks(3, run), [-(a + b + c) / 6] * 3)


def test_a_rank_without_a_gradient_leaves_even_the_sign_of_a_zero():
    def trained(turns, **options):
        b, params = builder(), [Parameter(np.ones(2, "float32")) for _ in range(2)]
        graphs = [b.build(ops.sum(p * np.float32([-0.0, 1]))) for p in params]
        group = StepGroup(graphs[0].engine, opt := optim.SGD(params, 1, 0.9), **options)
        for turn in turns:
            Step(graphs[turn], group)()
        return [it.read() for it in opt.moments()]

    found = on_ranks(2, lambda comm: trained([comm.rank], replicas=Ranks(comm)))
    assert np.signbit(found[0][0][0])
    assert_same_bits(found, [trained([0, 1], accumulate=2)] * 2)


def test_ranks_go_on_from_the_highest_random_counter():
    """Otherwise rank 0 would now draw the masks of rank 1."""

    def run(comm):
        g, step = model(comm=comm)
        if comm.rank == 0:
            g.forward(**batch(0))
        return step(**batch(0)), g.rng.read()

    g, whole = model(accumulate=2)
    g.forward(**batch(0))
    losses = whole(**batch(0)), whole(**batch(0))
    assert losses[0] != losses[1]
    assert_same_bits(on_ranks(2, run), [(loss, g.rng.read()) for loss in losses])
