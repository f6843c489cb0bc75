"""A compiled step notices what changes around it, and traces no more often than it must."""

import gc
import warnings
import weakref
from functools import partial

import pytest
import torch
from support.twins import Twins, batch, regression, small_network
from torch import nn, optim

from graph import GraphError
from graph.torch import TracingWarning, compile_step

MOMENTUM = partial(optim.SGD, lr=0.1, momentum=0.9)


def normalised():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def test_modes_freezing_and_sizes_come_back_with_no_new_trace_or_plan():
    twins, plans = Twins(MOMENTUM, normalised), set()
    for _ in range(2):
        for training, frozen, rows in (1, 0, 5), (0, 0, 5), (1, 1, 5), (1, 0, 7):
            for model, _ in twins:
                model[1].train(bool(training))
                model[0].requires_grad_(not frozen)
            twins.call(*batch(0, rows))
            twins.call(*batch(1, rows))
            plans.add(twins.step.plan)
    assert (twins.step.traces, len(plans)) == (3, 4)


def test_memory_that_is_replaced_is_followed_with_no_new_trace():
    def replace_state(model, optimizer):
        state = optimizer.state[model[0].weight]
        state["momentum_buffer"].data = state["momentum_buffer"] * 2

    twins = Twins(MOMENTUM, normalised)
    twins.run(2)
    for change in (
        lambda model, _: setattr(model[0].weight, "data", model[0].weight.data * 2),
        lambda model, _: model.share_memory(),
        lambda model, _: setattr(model[1].running_mean, "data", torch.ones(4)),
        replace_state,
    ):
        for pair in twins:
            change(*pair)
        twins.run(2)
    assert twins.step.traces == 1


def test_another_dtype_is_traced_again_and_state_of_the_old_one_is_refused():
    twins = Twins(optim.Adam)
    twins.run(1)
    x, y = [t.double() for t in batch()]
    for model, _ in twins:
        model.double()
    with pytest.raises(GraphError, match=r"'exp_avg' of '0.weight' is torch.float32"):
        twins.step(x, y)
    for _, optimizer in twins:
        optimizer.load_state_dict(optimizer.state_dict())
    twins.call(x, y)


def test_a_layout_such_as_channels_last_trains_where_it_lies():
    def make():
        return nn.Conv2d(2, 3, 2)

    x = torch.randn(2, 2, 3, 3)
    for kind in optim.Adam, optim.RMSprop, optim.Adamax:
        twins = Twins(kind, lambda: make().to(memory_format=torch.channels_last), squared)
        twins.call(x)
        twins.call(x.contiguous(memory_format=torch.channels_last))

    twins = Twins(MOMENTUM, make, squared)
    twins.call(x)
    twins.model.to(memory_format=torch.channels_last)
    model, optimizer = twins.reference
    optimizer.zero_grad()
    squared(model, x).backward()
    optimizer.step()
    twins.step(x)
    torch.testing.assert_close(twins.model.weight, model.weight)


def squared(model, x):
    return model(x).square().mean()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = small_network(), torch.tensor(2.0)
        self.register_buffer("shift", torch.zeros(2))

    def loss(self, x):
        return (self.net(x) * self.scale + self.shift).square().mean()


def test_members_that_are_replaced_and_hooks_are_noticed():
    model, x, handles = Scaled(), batch()[0], []
    step = compile_step(model.loss)
    state = {name: t * 2 for name, t in model.state_dict().items()}
    for change in (
        lambda: None,
        lambda: model.load_state_dict(state, assign=True),
        lambda: setattr(model, "shift", torch.ones(2)),
        lambda: setattr(model, "scale", torch.tensor(3.0)),
        lambda: model.net.__setitem__(1, nn.ReLU()),
        lambda: handles.append(model.net[0].register_forward_hook(lambda *it: it[2] + 1)),
        lambda: handles.pop().remove(),
        lambda: model.net.__delitem__(1),
    ):
        change()
        for _ in range(20):
            result = step(x)
        torch.testing.assert_close(result, model.loss(x))
    assert step.traces == 8


def test_it_follows_the_options_of_pytorchs_layers_and_other_python_state_after_retrace():
    model, x = nn.Sequential(nn.LeakyReLU(0.5), nn.Dropout(1.0)), -torch.ones(2)
    model.scale = 1
    step = compile_step(lambda x: model(x) * model.scale)
    assert step(x).tolist() == [0] * 2
    model[0].negative_slope, model[1].p = 0.25, 0.0
    assert step(x).tolist() == [-0.25] * 2
    model.scale = 2
    assert step(x).tolist() == [-0.25] * 2
    step.retrace()
    assert step(x).tolist() == [-0.5] * 2


def test_it_warns_once_with_the_cause_if_it_keeps_tracing_and_keeps_few_traces():
    step, x = compile_step(lambda x, n: x * n), torch.ones(2)
    with pytest.warns(TracingWarning, match="neither a tensor nor a float") as caught:
        assert [step(x, n)[0] for n in range(18)] == [*range(18)]
    assert [it.filename for it in caught] == [__file__]
    step(x, 17)
    step(x, 0)
    assert step.traces == 19


def test_floats_are_inputs_even_where_the_function_tests_them():
    step, x = compile_step(lambda x, *, a: x * (a + 1) if a > 0 else -x), torch.ones(2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [step(x, a=a)[0] for a in (1.0, 2.0, -1.0, 3.0, -2.0)] == [2, 3, -1, 4, -1]
    assert step.traces == 2


def test_tensors_that_cannot_be_borrowed_are_fed():
    def make():
        model = small_network()
        model.register_buffer("calls", torch.zeros((), dtype=torch.int32))
        model.register_buffer("weights", torch.arange(4.0)[::2])
        return model

    def loss(model, x, y):
        model.calls += 1
        return regression(model, x, y * model.weights) * model.calls

    twins = Twins(MOMENTUM, make, loss)
    twins.run(2)
    for model, _ in twins:
        model.weights += 1
    twins.run(2)
    assert (twins.model.calls, twins.step.traces) == (4, 1)


def test_a_parameter_with_gaps_or_with_shared_memory_is_refused():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    step = compile_step(partial(squared, model), MOMENTUM(model.parameters()))
    x = batch()[0]
    step(x)
    model[1].weight.data = model[0].weight.data
    with pytest.raises(GraphError, match=r"'0.weight' and '1.weight' share memory"):
        step(x)
    model[1].weight.data = torch.ones(3, 6)[:, ::2]
    with pytest.raises(GraphError, match=r"'1.weight' trains.*contiguous"):
        step(x)


def test_a_step_frees_its_memory_and_lets_go_of_replaced_parameters():
    model = small_network()
    optimizer = optim.AdamW(model.parameters())
    step = compile_step(partial(regression, model), optimizer)
    step(*batch())
    held = [weakref.ref(it) for it in (step, step.plan, step._memory.engine.arena, optimizer)]
    evaluate = compile_step(model)
    evaluate(batch()[0])
    held.append(weakref.ref(model[0].weight))
    model[0].weight = nn.Parameter(torch.ones(4, 3))
    evaluate(batch()[0])
    del step, optimizer
    gc.collect()
    assert [it() for it in held] == [None] * 5
