"""Plans: their memory, their cache, the budget and the profile."""

import ast
from pathlib import Path

import numpy as np
import pytest
from resnet import ResNet
from support.models import (
    Cube,
    assert_same_bits,
    builder,
    rows,
    tiny_gpt,
    tiny_mlp,
    tokens,
    weights,
)
from support.plans import assert_sound

from arena import ArenaExhausted
from graph import Builder, GraphError, Parameter, ops, optim
from graph.compile.plan import cache, placement
from graph.compile.plan.cache import MAX_PLANS
from graph.compile.plan.search import make_plan
from graph.compile.record.recorder import Recorder, Variant
from graph.compile.replay.executable import Executable, Workspace
from graph.compile.update.nonfinite import NormCheck
from graph.compile.update.optimizers import apply_update
from graph.core.saver import SavedTensors
from graph.engines.kernels import KERNELS
from graph.engines.launch import Phase
from graph.engines.tensor import Spec


def trained(g, batch, **options):
    step = g.compile(optim.AdamW(g.parameters()), **options)
    return step, [step(**batch), step(**batch), *weights(g)]


def test_a_gpt_plan_is_sound_and_the_check_can_fail():
    plan = trained(tiny_gpt(), tokens(0))[0].plan
    assert_sound(plan)
    plan.offsets.update(dict.fromkeys(plan.offsets, 0))
    with pytest.raises(AssertionError, match="overlap"):
        assert_sound(plan)


@pytest.mark.parametrize("count", [50, 5000])
def test_placement_never_overlaps(count):
    rng = np.random.default_rng(count)
    sizes, firsts = 64 * rng.integers(0, 50, count), rng.integers(0, 200, count)
    lasts = firsts + rng.integers(0, 30, count)
    offsets = placement.place(sizes, firsts, lasts)
    for moment in range(230):
        live = np.flatnonzero((firsts <= moment) & (moment <= lasts) & (sizes > 0))
        live = live[np.argsort(offsets[live])]
        assert ((offsets + sizes)[live[:-1]] <= offsets[live[1:]]).all()


def test_placement_tries_again_with_what_stuck_out(monkeypatch):
    def excess():
        ratios = []
        for rng in map(np.random.default_rng, range(10)):
            sizes, firsts = 64 * rng.choice([1, 3, 4], 40), rng.integers(0, 60, 40)
            spans = firsts, firsts + rng.geometric(0.15, 40)
            peak = (placement.place(sizes, *spans) + sizes).max()
            ratios.append(peak / placement.profile(sizes, *spans).max() - 1)
        return np.mean(ratios)

    found = excess()
    monkeypatch.setattr(placement, "_STACKINGS", 1)
    assert found < excess() / 2


def test_chains_fuse_and_slices_are_views():
    b, w = builder(), Parameter(np.ones((6, 4), "float32"))
    x = b.input("x")
    step = b.build(ops.tanh(ops.linear(x[:, 1:], w, w[:, 0]) * 2 + 1)).compile()
    step(np.ones((3, 5), "float32"))
    assert [it.kernel for it in step.plan.trace.instructions] == ["matmul"]


def test_a_comparison_fuses_with_its_reader_but_a_cast_does_not():
    b, data = builder(), np.array([-1.5, 0.5, 2.5], "float32")
    x = b.input("x")
    selected = b.build(ops.where(x > 0, x, 7.0)).compile()
    assert selected(data).tolist() == [7, 0.5, 2.5]
    assert len(selected.plan.trace.instructions) == 1
    assert b.build(x.astype("int64") * x).compile()(data).tolist() == [1.5, 0, 5]


@pytest.mark.parametrize(
    ("block", "joins"),
    [
        (lambda x: x + ops.tanh(ops.layer_norm(x)), 1),
        (lambda x: ops.rms_norm(x) + x, 1),  # the addend is the norm's own g
        (lambda x: ops.layer_norm(x) * ops.rms_norm(x) + x, 2),
        (lambda x: ops.layer_norm(x.T).T * x, 0),
        (lambda x: ops.layer_norm(x + 1) * x, 1),
    ],
)
def test_a_norms_gradient_adds_that_of_a_residual_connection(block, joins):
    w = Parameter(np.random.default_rng(0).normal(size=(9, 9)).astype("float32"))
    g = builder().build(ops.sin(block(w @ w)).sum())
    g.forward(), g.backward()
    expected, w.grad = w.grad.copy(), None
    step = g.compile(backward=True)
    step()
    assert_same_bits(w.grad, expected)
    code = step.plan.trace.instructions
    assert sum(it.kernel == "norm_grad" and it.ins[-1] is not None for it in code) == joins


def test_a_replay_allocates_nothing_in_the_arena():
    g = tiny_gpt(dropout=0.1)
    step, _ = trained(g, tokens(0))
    before = g.arena.stats()
    step(**tokens(1))
    assert g.arena.stats().allocs == before.allocs
    assert before.high_water == step.plan.peak_bytes


def test_many_shapes_share_one_workspace_and_a_bounded_cache():
    g = tiny_mlp()
    step = g.compile(optim.SGD(g.parameters()))
    peaks = []
    for batch in [*range(1, 2 * MAX_PLANS), 0]:
        step(**rows(0, batch))
        peaks.append(step.plan.peak_bytes)
    assert len(step._entries) == MAX_PLANS
    assert g.arena.stats().high_water == g.arena.stats().live_bytes == max(peaks) > peaks[-1]
    del step
    assert g.arena.stats().live_bytes == 0


@pytest.mark.parametrize(("limit", "kept"), [(cache.MAX_INSTRUCTIONS, 40), (10, MAX_PLANS)])
def test_a_step_keeps_more_small_plans_if_their_shapes_recur(monkeypatch, limit, kept):
    monkeypatch.setattr(cache, "MAX_INSTRUCTIONS", limit)
    b = Builder()
    step = b.build(b.input("x").sum()).compile()
    for size in [*range(40)] * 2:
        step(np.ones(size))
    assert len(step._entries) == kept


def test_a_step_that_does_not_fit_its_arena_can_go_on_with_a_smaller_batch():
    b = builder(capacity="64KiB")
    step = b.build(b.input("x") + 1).compile()
    assert step(np.ones(2)).tolist() == [2, 2]
    with pytest.raises(ArenaExhausted, match=r"cannot allocate 512.0 KiB"):
        step(np.ones(1 << 16))
    assert step(np.ones(2)).tolist() == [2, 2]


def test_an_output_that_is_a_parameter_is_read_before_the_update():
    w = Parameter(np.ones(2))
    step = builder().build(ops.sum(w), w).compile(optim.SGD([w], lr=1.0))
    assert [step()[1].tolist() for _ in range(3)] == [[1, 1], [0, 0], [-1, -1]]


def test_a_wrong_infer_is_caught():
    wrong = type("Wrong", (Cube,), {"infer": lambda self, x: (x.shape, "float64")})
    with pytest.raises(GraphError, match=r"Wrong.*infer promised"):
        tiny_mlp(wrong).compile()(**rows(0))


def test_a_budget_holds_with_the_same_bits():
    def run(budget):
        g = tiny_gpt(layers=4, context=64, dropout=0.1)
        return trained(g, tokens(0, batch=16, time=64), memory_budget=budget)

    free, expected = run(None)
    repeats = [free.plan.recomputed]
    for share in (0.8, 0.6, 0.45):
        step, results = run(int(share * free.plan.peak_bytes))
        assert step.plan.peak_bytes <= share * free.plan.peak_bytes
        assert_sound(step.plan)
        assert_same_bits(results, expected)
        repeats.append(step.plan.recomputed)
    assert repeats == sorted(set(repeats))
    with pytest.raises(GraphError, match="smallest peak"):
        run("10 KiB")


def test_a_large_step_recomputes_cheap_values_with_the_same_bits():
    batch = tokens(0, batch=64, time=64)
    g, plain = (tiny_gpt(width=48, context=64) for _ in range(2))
    step = g.compile(backward=True)
    assert_same_bits(step(**batch), plain.forward(**batch))
    plain.backward()
    assert_same_bits([p.grad for p in g.parameters()], [p.grad for p in plain.parameters()])
    assert {it.kernel for it in step.plan.trace.instructions if it.repeat} == {"map", "norm"}


def test_a_large_resnet_recomputes_its_activations_with_the_same_bits():
    images = np.random.default_rng(0).standard_normal((32, 3, 32, 32), np.float32)
    b = builder()
    g = b.build(ResNet((16,), depth=3, classes=4)(b.input("x")).sum())
    g.forward(images)
    saved = g.report().saved_bytes
    g.backward()
    expected = [p.grad for p in g.parameters()]
    optim.SGD(g.parameters()).zero_grad()
    g.engine.threads = 2  # each one adds scratch to the peak
    step = g.compile(backward=True)
    step(images)
    assert_same_bits([p.grad for p in g.parameters()], expected)
    assert step.plan.peak_bytes < 0.85 * saved
    assert {it.kernel for it in step.plan.trace.instructions if it.repeat} == {"map"}


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}])
def test_profile_times_every_launch_and_changes_nothing(options):
    results = []
    for profiled in (False, True):
        g = tiny_gpt(dropout=0.1)
        step = g.compile(optim.AdamW(g.parameters()), **options)
        step(**tokens(0))
        if profiled:
            profile = step.profile(**tokens(1), repeat=2)
            assert len(profile.rows) == len(step.plan.trace.instructions)
        results.append([step(**tokens(2)), step(**tokens(3)), *weights(g)])
    assert_same_bits(*results)
    qkv = next(row for row in profile.rows if row.kernel == "matmul")
    assert (qkv.flops, qkv.phase) == (2 * 27 * 72 * 24, "forward")
    assert qkv.gflops > 0
    assert "adamw" in str(profile)


def test_a_checkpoints_launches_count_as_recomputed():
    plans = [trained(tiny_gpt(checkpoint=flag), tokens(0))[0].plan for flag in (False, True)]
    assert plans[0].recomputed == 0 < plans[1].recomputed


@pytest.mark.parametrize("placed", [False, True], ids=["leased", "in a workspace"])
def test_a_plan_has_an_entry_point_for_each_phase(placed):
    b, w = builder(), Parameter(np.array([1.0, 2, 3]))
    x = b.input("x", requires_grad=True)
    g, opt = b.build(ops.square(x * w)), optim.SGD([w], lr=0.5)
    variant = Variant((Spec((3,), w.dtype),), True, g.schedule.trainable())
    recorder = Recorder(g.schedule, g.engine, SavedTensors(g.arena), g.rng, variant)
    recorder.forward()
    grads = recorder.backward(seeded=True)
    apply_update(
        [opt], NormCheck(None, opt.clips), recorder, {w: grads.pop(*g.schedule.parameters)}
    )
    recorder.commit()
    plan = make_plan(recorder.finish(grads), g.engine, None, g.engine.machine())
    workspace = Workspace(g.arena.adopt(plan.peak_bytes), plan.offsets) if placed else None
    executable = Executable(plan.trace, g.engine, [[it] for it in Phase], workspace=workspace)
    forward, backward, update = executable.entries

    frame = [None] * len(executable.registers)
    assert forward(frame, (np.array([1.0, -1, 2]),))[0].tolist() == [1, 4, 36]
    assert backward(frame, (np.array([1.0, 10, 0]),))[0].tolist() == [2, -80, 0]
    assert w.data.tolist() == [1, 2, 3]
    assert update(frame, ()) == []
    assert w.data.tolist() == [0, -18, 3]


def test_no_pass_tests_a_kernels_name():
    for path in Path(placement.__file__).parent.glob("*.py"):
        tests = [it for it in ast.walk(ast.parse(path.read_text())) if isinstance(it, ast.Compare)]
        compared = {getattr(it, "value", None) for test in tests for it in ast.walk(test)}
        assert compared.isdisjoint(KERNELS), path.name
