"""`compile_step` is ordered on whichever stream is current in PyTorch."""

from unittest import mock

import pytest
from support.cuda_steps import (
    assert_as_on_cpu,
    batch,
    classifying,
    mlp,
    on_cpu,
    pytorch_on_gpu,
    torch,
)

from graph import GraphError
from graph.torch import compile_step

__all__ = ["pytorch_on_gpu"]


def late(t):
    """A copy that the current stream, which is kept busy, makes long after this returns."""
    if t.is_cuda:
        torch.cuda._sleep(50_000_000)
    return t.clone()


class OwnStep(torch.optim.SGD):
    def step(self):
        super().step()


def plain(model):
    """It checks no index, so the host never waits for it."""
    return compile_step(lambda x, y: model(x).sum(), torch.optim.AdamW(model.parameters(), 0.1))


def hooked(model):
    model[0].weight.register_hook(late)
    return plain(model)


def handing_over(model):
    return compile_step(lambda x, y: model(x).sum(), OwnStep(model.parameters(), 0.1))


def flushed(model):
    step = classifying(model, torch.optim.AdamW(model.parameters(), 0.1), accumulate=2)

    def call(x, y):
        loss = step(x, y)
        model[2].bias.data.copy_(late(model[2].bias.data) * 0.5)
        step.flush()
        return loss

    return call


@pytest.mark.parametrize("make", [plain, hooked, handing_over, flushed])
def test_each_call_is_in_order_with_the_stream_that_is_current(make):
    def scenario(device):
        model, found = mlp(device), []
        step, first, second = make(model), torch.cuda.Stream(), torch.cuda.Stream()
        for seed, stream in enumerate([first, first, second, None, first]):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                x, y = batch(device, seed)
                loss = step(late(x), y)
            if seed == 1:
                torch.ones(1, device=device).item()  # this time the default stream runs first
            with torch.cuda.stream(stream):
                torch.full_like(x, torch.nan)  # it may get the memory that the input had
                found.append(on_cpu((loss, model.state_dict())))
        return found

    assert_as_on_cpu(scenario, exactly=make is not handing_over)


def test_a_call_under_pytorchs_capture_is_refused():
    step, (x, _) = compile_step(mlp("cuda")), batch("cuda")
    with (
        torch.cuda.stream(torch.cuda.Stream()),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True),
        pytest.raises(GraphError, match=r"cannot be captured by torch\.cuda\.graph"),
    ):
        step(x)
