"""A parameter is updated as soon as backward is done with it, and no result or promise changes."""

from functools import partial

import numpy as np
import pytest
from support.early import VOCABULARY, after_first_update, busy_model, ids, state_of, updates_early
from support.interrupts import check_every_point
from support.models import Cube, assert_same_bits, builder
from support.optimizers import Factored, Lion
from support.plans import assert_sound
from support.primitives import PrimitiveEngine

from graph import BudgetError, Parameter, checkpoint, nn, ops, optim, scan
from graph.compile.passes import early_updates
from graph.engines.errors import BadIndexError
from graph.engines.numpy import NumpyEngine


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(early_updates, "_BUCKET_BYTES", 128)


def two_optimizers(params):
    return [optim.SGD(params[::2], 0.1, momentum=0.9), Factored(params[1::2])]


def adamw(params, **options):
    return [optim.AdamW(params, 0.1, no_decay=lambda p: len(p.shape) == 1, **options)]


def follows_a_plain_loop(model, optimizers=adamw, inputs=ids, **options):
    g, twin = model(), model()
    opts, twin_opts = optimizers(g.parameters()), optimizers(twin.parameters())
    step = g.compile(opts, **options)
    for seed in range(2):
        expected = twin.forward(**inputs(seed))
        twin.backward()
        for opt in twin_opts:
            opt.step()
            opt.zero_grad()
        assert_same_bits(step(**inputs(seed)), expected)
        assert_same_bits(state_of(g, opts), state_of(twin, twin_opts))
    assert_sound(step.plan)
    return step, partial(state_of, g, opts)


def mlp(width, depth, engine="native"):
    b, rng = builder(engine), np.random.default_rng(0)
    h = b.input("x")
    for _ in range(depth):
        h = ops.relu(nn.Linear(width, width, rng=rng)(h))
    return b.build(h.sum())


@pytest.mark.parametrize("kind", [optim.AdamW, Lion])
def test_a_deep_mlp_has_one_gradient_at_a_time(kind):
    g = mlp(256, 12)
    g.engine.threads, step = 1, g.compile(kind(g.parameters()))
    step(np.ones((4, 256), "float32"))
    assert step.plan.peak_bytes < 0.2 * sum(p.data.nbytes for p in g.parameters())


def test_small_parameters_share_launches():
    def updates(g, width):
        step = g.compile(optim.AdamW(g.parameters()))
        step(np.ones((4, width), "float32"))
        return [len(it.ins) - 2 for it in step.plan.trace.instructions if it.kernel == "adamw"]

    assert updates(mlp(64, 3), 64) == [6]
    assert updates(mlp(128, 12), 128) == [8, 8, 8]


@pytest.mark.usefixtures("small_buckets")
class TestInSmallBuckets:
    @pytest.mark.parametrize(
        ("optimizers", "model"),
        [
            (adamw, {}),
            (two_optimizers, {}),
            (adamw, {"dtype": "bfloat16"}),
            (adamw, {"wrap": checkpoint}),
            (adamw, {"engine": "numpy"}),
            (adamw, {"engine": PrimitiveEngine}),
        ],
    )
    def test_the_bits_are_those_of_a_plain_loop(self, optimizers, model):
        step, _ = follows_a_plain_loop(partial(busy_model, **model), optimizers)
        assert updates_early(step)

    def test_a_repeated_launch_reads_the_old_weights(self):
        def model():
            b = builder()
            w, *others = [Parameter(np.eye(8, dtype="float32") + i / 9) for i in range(6)]
            h = x = b.input("x")
            for other in others:
                h = ops.tanh(h @ other + ops.tanh(x @ w))
            return b.build(h.sum())

        def inputs(seed):
            return {"x": np.random.default_rng(seed).normal(size=(64, 8)).astype("float32")}

        with pytest.raises(BudgetError) as refusal:
            follows_a_plain_loop(model, inputs=inputs, memory_budget=1)
        least = refusal.value.least_bytes
        step, _ = follows_a_plain_loop(model, inputs=inputs, memory_budget=least)
        assert any(it.repeat and it.kernel == "matmul" for it in after_first_update(step))

    def test_a_native_loop_cannot_fail_and_so_may_follow_an_update(self):
        def model():
            b, (w, head) = builder(), [Parameter(np.eye(8, dtype="float32") + i) for i in (0, 1)]
            h = scan(lambda h, x: (ops.tanh(h @ w + x), ()), w[0], b.input("x"))[0]
            return b.build(ops.tanh(h @ head).sum())

        step, _ = follows_a_plain_loop(model, inputs=lambda _: {"x": np.ones((3, 8), "float32")})
        assert "loop" in [it.kernel for it in after_first_update(step)]

    def test_a_step_that_clips_or_checks_waits_for_all_gradients(self):
        for optimizers, on_nonfinite in (
            (partial(adamw, max_grad_norm=0.1), "ignore"),
            (adamw, "skip"),
        ):
            step, _ = follows_a_plain_loop(busy_model, optimizers, on_nonfinite=on_nonfinite)
            kernels = [it.kernel for it in step.plan.trace.instructions]
            assert not updates_early(step) and kernels.count("adamw") == 1

    def test_accumulated_gradients_are_added_early_with_the_same_bits(self, monkeypatch):
        def run():
            g = busy_model()
            step = g.compile(opts := adamw(g.parameters()), accumulate=3)
            early = [step(**ids(seed)) and bool(after_first_update(step)) for seed in range(3)]
            return early, state_of(g, opts)

        early, found = run()
        monkeypatch.undo()
        late, expected = run()
        assert all(early) and not any(late)
        assert_same_bits(found, expected)

    def test_a_bad_index_and_a_profile_change_nothing(self):
        step, state = follows_a_plain_loop(busy_model)
        before = state()
        step.profile(**ids(0), repeat=2)
        for name in "xy":
            with pytest.raises(BadIndexError):
                step(**ids(0) | {name: np.full(6, 2 * VOCABULARY)})
        assert_same_bits(state(), before)

    def test_a_custom_node_that_raises_in_backward_changes_nothing(self, monkeypatch):
        step, state = follows_a_plain_loop(partial(busy_model, first=Cube))
        before = state()
        monkeypatch.setattr(Cube, "backward", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            step(**ids(0))
        assert_same_bits(state(), before)

    def test_indices_that_only_backward_sees_are_checked_before_any_update(self):
        class Drifting(Cube):
            """It gives other indices when its checkpoint runs again."""

            calls = 0

            def forward(self, x):
                Drifting.calls += 1
                return x + 99 * (Drifting.calls > 1)

        b, table, head = builder(), Parameter(np.ones((VOCABULARY, 8))), Parameter(np.ones((8, 8)))
        h = checkpoint(lambda x: ops.embedding(b.add(Drifting(), x), table), b.input("x"))
        step = b.build((h @ head).sum()).compile(optim.SGD([table, head], 1.0))
        with pytest.raises(BadIndexError):
            step(ids(0)["x"])
        assert (head.data == 1).all()

    def test_an_engine_that_runs_out_of_memory_late_undoes_the_updates(self):
        class Exhausted(NumpyEngine):
            fails = False

            def launch(self, kernel, *operands):
                if self.fails and kernel == "embedding_grad":
                    raise MemoryError
                super().launch(kernel, *operands)

        step, state = follows_a_plain_loop(partial(busy_model, Exhausted))
        before, Exhausted.fails = state(), True
        assert "embedding_grad" in [it.kernel for it in after_first_update(step)]
        with pytest.raises(MemoryError):
            step(**ids(0))
        assert_same_bits(state(), before)

    @pytest.mark.slow
    def test_ctrl_c_at_any_point_changes_all_or_nothing(self):
        def scene():
            g = mlp(8, 2, "numpy")
            step = g.compile(opts := adamw(g.parameters()))
            return lambda: partial(step, np.ones((2, 8), "float32")), partial(state_of, g, opts)

        check_every_point(scene, stride=81)
