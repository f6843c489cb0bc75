"""The search for a plan that fits a budget: its least budget, its threads and its length."""

import numpy as np
import pytest
from support.models import assert_same_bits, builder, tiny_gpt, tokens, weights
from support.plans import assert_sound

from graph import BudgetError, Parameter, ops, optim, scan
from graph.compile.passes import early_updates
from graph.compile.plan import search as planning
from graph.compile.plan.scratch import sized


def parameter(*shape):
    return Parameter(np.random.default_rng(0).normal(0, 0.1, shape).astype("float32"))


def attention():
    return ops.attention(*[parameter(2, 512, 16)] * 3, 2, causal=True)


def convolutions():
    x = ops.relu(ops.conv2d(parameter(8, 8, 24, 24), parameter(16, 8, 3, 3), padding=1))
    return ops.max_pool2d(ops.conv2d(x, parameter(16, 16, 3, 3)), 2)


def products():
    """Each thread packs the left factor, whose columns are whole pages apart."""
    return ops.tanh(parameter(128, 2048).T @ parameter(128, 192)) @ parameter(192, 8)


def loop():
    w = parameter(32, 32)
    return scan(
        lambda h, x: (ops.tanh(w @ (h.T @ w).T + x),) * 2, parameter(32, 2048), parameter(5, 1)
    )[0]


def run(model, threads, budget):
    g = builder().build(ops.square(model()).sum())
    g.engine.threads = threads
    step = g.compile(backward=True, memory_budget=budget)
    return step, [step(), *[p.grad for p in g.parameters()]]


def least_for(model, threads, budget=1):
    with pytest.raises(BudgetError, match="no plan fits memory_budget") as refusal:
        run(model, threads, budget)
    return refusal.value.least_bytes


@pytest.mark.parametrize("model", [attention, convolutions, products, loop])
def test_the_least_budget_works_on_any_threads_with_the_same_bits(model):
    least = least_for(model, 1)
    assert least_for(model, 1, least - 1) == least_for(model, 64) == least
    free, expected = run(model, 64, None)
    assert free.plan.peak_bytes > run(model, 1, None)[0].plan.peak_bytes
    for budget in (least, (least + free.plan.peak_bytes) // 2):
        step, results = run(model, 64, budget)
        assert step.plan.peak_bytes <= budget
        assert_sound(step.plan)
        assert_same_bits(results, expected)


def test_a_budget_that_all_threads_fit_takes_none_away():
    free = run(attention, 8, None)[0].plan
    code = run(attention, 8, free.peak_bytes)[0].plan.trace.instructions
    assert {it.machine[0] for it in code if it.machine} == {8}


def test_long_attention_gives_up_only_the_threads_that_do_not_fit():
    b, x = builder(), np.random.default_rng(0).normal(size=(1, 8192, 16)).astype("float32")
    g = b.build(ops.attention(*[b.input("x")] * 3, 1, causal=True) * 2)
    g.engine.threads, budget = 64, 16 << 20
    step = g.compile(memory_budget=budget)
    found = step(x)
    attend, double = step.plan.trace.instructions
    threads, isa = attend.machine
    assert 1 < threads < 64 == double.machine[0]
    one_more = sized(attend, g.engine, (threads + 1, isa)).scratch.nbytes - attend.scratch.nbytes
    assert step.plan.peak_bytes <= budget < step.plan.peak_bytes + one_more
    g.engine.threads = 2
    assert_same_bits(found, g.forward(x))


def test_a_long_trace_gets_several_cuts_for_each_plan(monkeypatch):
    def chain():
        x = parameter(256, 16)
        for _ in range(10):
            x = ops.tanh(x @ parameter(16, 16))
        return x

    plans, simplified, counts = [], planning.simplified, []
    monkeypatch.setattr(planning, "simplified", lambda *args: plans.append(0) or simplified(*args))
    for length in (1000, 16):
        monkeypatch.setattr(planning, "_INSTRUCTIONS_PER_CUT", length)
        plans.clear()
        least = least_for(chain, 1)
        counts.append(len(plans))
    assert counts[1] < counts[0]
    (step, results), (free, expected) = run(chain, 2, least), run(chain, 2, None)
    assert step.plan.peak_bytes <= least < free.plan.peak_bytes * 0.6
    assert_sound(step.plan)
    assert_same_bits(results, expected)


def transformer(budget):
    """It is gpt-mid of the benchmarks, with a quarter of its width and of its tokens."""
    g = tiny_gpt(vocabulary=256, context=64, width=64, layers=4, heads=4)
    g.engine.threads = 2
    step = g.compile(optim.AdamW(g.parameters()), memory_budget=budget)
    return step, [step(**tokens(0, 4, 64, 256)), *weights(g)]


def test_a_transformer_trains_in_the_room_of_a_few_activations(monkeypatch):
    monkeypatch.setattr(early_updates, "_BUCKET_BYTES", early_updates._BUCKET_BYTES // 16)
    budget = 14 << 16
    (step, results), (free, expected) = transformer(budget), transformer(None)
    assert step.plan.peak_bytes <= budget < free.plan.peak_bytes / 4
    assert_sound(step.plan)
    assert_same_bits(results, expected)


def test_a_value_is_not_made_again_where_there_is_room_to_keep_it(monkeypatch):
    step, results = transformer(budget := 22 << 16)
    monkeypatch.setattr(planning, "_RELAXATIONS", 0)
    first_fit, expected = transformer(budget)
    assert step.plan.recomputed < 0.8 * first_fit.plan.recomputed
    assert step.plan.peak_bytes <= budget
    assert_same_bits(results, expected)
