"""Models from their own libraries follow eager PyTorch, over changes of batch size and length."""

import pytest
from support.follow_eager import (
    SHAPES,
    assert_follows_eager,
    through_compile_step,
    through_the_backend,
)
from support.torch_zoo import OTHERS, ZOO

from graph.torch.trace import tracing

pytestmark = pytest.mark.filterwarnings("error::graph.torch.TracingWarning")


@pytest.mark.parametrize("name", ZOO)
def test_compile_step_follows_eager(name):
    step = assert_follows_eager(ZOO[name], through_compile_step)
    assert step.traces == 2  # only the batch of one row needs a second


@pytest.mark.parametrize("name", OTHERS)
def test_other_architectures_follow_eager(name):
    assert_follows_eager(OTHERS[name], through_compile_step, SHAPES[1:3])


@pytest.mark.parametrize("name", ZOO)
def test_the_backend_follows_eager(name, monkeypatch):
    operands = []
    specialise = tracing.Trace.specialise

    def spy(trace, numbers):
        program = specialise(trace, numbers)
        operands.extend(it for call in program.calls for it in call.operands)
        return program

    monkeypatch.setattr(tracing.Trace, "specialise", spy)
    parameters = [it for it in ZOO[name]()[0].parameters() if it.requires_grad]
    assert_follows_eager(ZOO[name], through_the_backend, SHAPES[1:3])
    # Dynamo leaves to PyTorch what it cannot trace, and that would pass too.
    ours = {it.shape for it in operands if it.call is None and it.requires_grad}
    assert ours >= {tuple(it.shape) for it in parameters}
