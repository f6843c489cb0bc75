"""What a compiled step takes, gives back and refuses."""

import copy
import threading
from collections import namedtuple
from functools import partial

import pytest
import torch
from support.twins import Twins, batch, regression, small_network
from torch import nn, optim

import graph
from graph import GraphError
from graph.torch import compile_step

SGD = partial(optim.SGD, lr=0.1)
OUTSIDE = torch.ones(3, requires_grad=True)
Pair = namedtuple("Pair", "x y")


def test_arguments_may_be_nested_strided_narrow_or_require_grad():
    def loss(model, pair, *, more, scale):
        value = regression(model, *pair) * scale + more["counts"][0].sum()
        return value, more["counts"][0] + 1

    twins, (x, y) = Twins(SGD, loss=loss), batch()
    counts = torch.tensor([255, 3], dtype=torch.uint8)
    strided, negated = x.t().contiguous().t(), torch.complex(x, x).conj().imag
    for given in x, x + 1, strided, negated, x[:1].expand(5, 3), x.clone().requires_grad_():
        twins.call(Pair(given, y), more={"counts": [counts]}, scale=given[0, 0].item())
    assert twins.step.traces == 2


def test_outputs_belong_to_the_caller():
    model = small_network()
    step = compile_step(lambda x: (model(x).sum(), model[0].bias, x), SGD(model.parameters()))
    x, bias = batch()[0], model[0].bias.detach().clone()
    results = [step(x) for _ in range(3)]
    assert not any(t.requires_grad for it in results for t in it)
    results[2][2].zero_()
    torch.testing.assert_close(results[0][1:], (bias, batch()[0]))
    torch.testing.assert_close(x, batch()[0])


def test_an_argument_is_written_in_place_unless_it_shares_memory():
    step = compile_step(lambda x, y: (x.mul_(2) + y).sum())
    x = torch.ones(2, 2)
    for column in 0, 0, 1:
        step(x[:, column], x[:, 1 - column])
    assert (x.tolist(), x._version) == ([[4, 2], [4, 2]], 3)
    with pytest.raises(GraphError, match="shares its memory"):
        step(x[0], x[:, 0])
    with pytest.raises(GraphError, match="expanded"):
        step(x[0, :1].expand(2), x[1])


def test_a_parameter_that_the_function_writes_is_updated_from_that_value():
    def loss(model, x, y):
        with torch.no_grad():
            model[0].weight.clamp_(-0.2, 0.2)
        return regression(model, x, y)

    Twins(partial(optim.AdamW, lr=0.1), loss=loss, accumulate=2).run(4)


def test_parameters_may_be_arguments_but_nothing_computed_from_them():
    w = torch.ones(3, requires_grad=True)
    step = compile_step(lambda w, x: (w * x).sum(), SGD([w]))
    for _ in range(2):
        step(w, torch.ones(3))
    torch.testing.assert_close(w.detach(), torch.full((3,), 0.8))
    with pytest.raises(GraphError, match="computed outside"):
        step(w, w * 2)


def test_random_numbers_follow_the_global_generator():
    step, x = compile_step(nn.Dropout()), torch.ones(64)
    torch.manual_seed(1)
    first, state, second = step(x), torch.get_rng_state(), step(x)
    assert not first.equal(second)
    torch.set_rng_state(state)
    with torch.random.fork_rng():
        assert step(x).equal(second)
    assert step(x).equal(second)
    torch.manual_seed(1)
    assert step(x).equal(first)

    state = torch.get_rng_state()
    compile_step(torch.exp)(x)
    assert torch.get_rng_state().equal(state)


def test_it_trains_in_any_grad_mode():
    twins = Twins(optim.Adam)
    with torch.inference_mode():
        twins.step(*batch())
    model, optimizer = twins.reference
    regression(model, *batch()).backward()
    optimizer.step()
    twins.run(1, plainly=True)


def test_an_update_that_is_skipped_changes_nothing():
    def make():
        model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
        model.register_buffer("calls", torch.zeros((), dtype=torch.int32))
        model.register_buffer("last", torch.zeros(()))
        return model

    def loss(model, x, y):
        model.calls += 1
        model.last = model.last + x.mean()
        return regression(model, x, y)

    twins, (x, y) = Twins(SGD, make, loss, on_nonfinite="skip"), batch()
    for count in 1, 2:
        assert twins.step(x / 0, y).isnan()
        assert twins.step.skipped == count
        twins.compare()
        twins.run(1)
    grads = [p.grad for p in twins.reference[0].parameters()]
    assert twins.step.grad_norm == pytest.approx(nn.utils.get_total_norm(grads).item(), rel=1e-4)

    twins = Twins(SGD, make, loss, on_nonfinite="raise", accumulate=3)
    twins.step(x / 0, y)
    twins.step(x, y)
    with pytest.raises(GraphError, match="not finite"):
        twins.step.flush()
    twins.compare()


def test_plans_and_profiles_name_modules_and_keep_to_a_budget():
    model = small_network()
    step = compile_step(partial(regression, model), SGD(model.parameters()), memory_budget=64)
    with pytest.raises(GraphError, match="no plan yet"):
        _ = step.plan
    with pytest.raises(GraphError, match="budget"):
        step(*batch())
    step = compile_step(model, memory_budget="1MiB")
    assert any(row.node.startswith("2.") for row in step.profile(batch()[0], repeat=1).rows)
    assert any(it.label.startswith("2.") for it in step.plan.allocations)


def test_the_thread_count_follows_the_setting():
    step, before = compile_step(torch.exp), graph.get_num_threads()
    try:
        for count in 1, 2:
            graph.set_num_threads(count)
            step(torch.ones(2))
            assert step.provenance()["threads"] == count
    finally:
        graph.set_num_threads(before)


def test_it_has_one_caller_at_a_time():
    errors = []

    def intrude():
        with pytest.raises(GraphError, match="already running") as caught:
            step(torch.ones(2))
        errors.append(caught)

    def fn(x):
        other = threading.Thread(target=intrude)
        other.start()
        other.join()
        return x + 1

    step = compile_step(fn)
    assert step(torch.ones(2)).tolist() == [2, 2]
    assert len(errors) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fn": 3}, "a module or a function"),
        ({"fn": nn.Linear}, "a module or a function"),
        ({"optimizer": optim.SGD}, "an instance of torch.optim.Optimizer"),
        ({"optimizer": []}, "empty list"),
        ({"fallback": "ignore"}, "fallback must be"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
        ({"accumulate": 0}, "accumulate must be"),
        ({"on_nonfinite": "warn"}, "on_nonfinite must be"),
        ({"memory_budget": "much"}, "much"),
        ({"optimizer": None, "max_grad_norm": 1}, "needs an optimizer"),
        ({"optimizer": None, "accumulate": 2}, "needs an optimizer"),
    ],
)
def test_bad_options_are_refused_at_once(arguments, message):
    model = nn.Linear(1, 1)
    with pytest.raises((GraphError, ValueError), match=message):
        compile_step(**{"fn": model, "optimizer": SGD(model.parameters())} | arguments)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda model, x: None, "returns no tensor"),
        (lambda model, x: model(x), "return the loss first"),
        (lambda model, x: model(x).sum().detach(), "does not require grad"),
        (lambda model, x: (x * OUTSIDE).sum(), "none of the optimizer's"),
    ],
)
def test_a_function_that_cannot_train_is_refused(fn, message):
    model = nn.Linear(3, 1)
    step = compile_step(partial(fn, model), SGD(model.parameters()))
    for _ in range(2):
        with pytest.raises(GraphError, match=message):
            step(batch()[0])
    with pytest.raises(GraphError, match="cannot be copied"):
        copy.deepcopy(step)


def test_an_argument_that_requires_grad_gets_its_gradient():
    def loss(model, x, y, unused):
        return regression(model, x, y)

    twins, (x, y) = Twins(SGD, loss=loss), batch()
    model, optimizer = twins.reference
    ours, theirs, unused = [x.clone().requires_grad_() for _ in range(3)]
    for scale in (lambda t: t), (lambda t: t * 2):
        twins.step(scale(ours), y, unused)
        optimizer.zero_grad()
        regression(model, scale(theirs), y).backward()
        optimizer.step()
        torch.testing.assert_close(ours.grad, theirs.grad)
    assert unused.grad is None


def test_a_large_output_gives_its_place_in_the_workspace_to_backward():
    def loss(model, x, targets, with_logits):
        logits = model(x)
        value = nn.functional.cross_entropy(logits, targets)
        return (value, logits) if with_logits else value

    twins, peaks = Twins(SGD, partial(nn.Linear, 3, 2**14), loss), []
    for seed, with_logits in enumerate([False, True, True]):
        twins.call(batch(seed, 64)[0], torch.arange(64), with_logits)
        peaks.append(twins.step.plan.peak_bytes)
    assert peaks[1] - peaks[0] < 64 * 2**14


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        (partial(torch.autocast, "cpu"), "autocast"),
        (torch.autograd.forward_ad.dual_level, "tangents"),
        (torch.autograd.graph.save_on_cpu, "saved-tensor hooks"),
    ],
)
def test_a_mode_that_it_cannot_honour_is_refused_at_any_call(mode, message):
    twins = Twins(SGD)
    twins.run(3)
    with mode(), pytest.raises(GraphError, match=message):
        twins.step(*batch())
    twins.run(1)
    assert twins.step.traces == 1


def test_it_is_refused_under_vmap():
    step = compile_step(torch.exp)
    step(torch.ones(2))
    with pytest.raises(GraphError, match="vmap"):
        torch.vmap(step)(torch.ones(3, 2))
