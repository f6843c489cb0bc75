"""TorchScript that has run before, and so has been optimised, still trains in a compiled step."""

from functools import partial

import pytest
import torch
from support.twins import Twins, batch, regression, small_network
from torch import nn, optim

from graph import GraphError
from graph.torch import compile_step

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
sgd = partial(optim.SGD, lr=0.1)


def mish(x, beta: float = 1.0, gain: float = 1.0):
    return gain * x * torch.tanh(nn.functional.softplus(x, beta))


def warmed_up(script, x):
    for _ in range(3):
        script(x.clone().requires_grad_())
    return script


def test_a_function_has_its_gradient_and_its_defaults():
    scripted = warmed_up(torch.jit.script(mish), torch.ones(5, 2))
    twins = Twins(sgd, loss=lambda model, x, y: (scripted(model(x), gain=2.0) - y).square().mean())
    twins.run(3)
    with pytest.raises(TypeError, match="more arguments"):
        compile_step(lambda x: scripted(x, gian=2.0))(torch.ones(2))


def test_a_module_follows_its_mode():
    def make():
        model = nn.Sequential(small_network(), nn.BatchNorm1d(2))
        return warmed_up(torch.jit.script(model), batch()[0])

    twins = Twins(sgd, make, regression)
    for training in True, False, True:
        for model, _ in twins:
            model.train(training)
        twins.run(2)


def test_a_backward_in_cpp_is_refused_and_not_dropped():
    weight = torch.ones(2, requires_grad=True)
    # Bound before the trace, it reaches the executor, as a C++ extension reaches its own node.
    unseen = warmed_up(torch.jit.script(mish), weight.detach()).__call__
    step = compile_step(lambda x: unseen(weight * x).sum() + weight.sum(), sgd([weight]))
    with pytest.raises(GraphError, match="backward is C"):
        step(torch.ones(2))
