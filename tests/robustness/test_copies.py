"""A copy or a pickle of a model has memory of its own."""

import copy
import pickle

import pytest
from gpt import GPT, Config
from support.models import assert_same_bits, builder, tiny_mlp, tokens, uncompiled_step, weights

from graph import ops, optim

copiers = pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)


def loss_graph(model):
    b = builder()
    return b.build(ops.cross_entropy(model(b.input("x")), b.input("y")))


def train(g, opt):
    step = g.compile(opt)
    return [*(step(**tokens(seed)) for seed in range(3)), *weights(g)]


@copiers
def test_a_copied_model_trains_alone_and_alike(copied):
    model = GPT(Config(19, context=12, width=8, layers=1, heads=2))
    early, g = copied(model), loss_graph(model)
    twins = [loss_graph(early), loss_graph(copied(model))]
    results = [train(each, optim.AdamW(each.parameters())) for each in (*twins, g)]
    assert_same_bits(results[0], results[2])
    assert_same_bits(results[1], results[2])


def test_an_optimizer_is_copied_with_its_moments():
    model = GPT(Config(19, context=12, width=8, layers=1, heads=2))
    g = loss_graph(model)
    opt = optim.AdamW(g.parameters())
    uncompiled_step(g, opt)(**tokens(0))
    twin, twin_opt = copy.deepcopy((model, opt))
    assert_same_bits(train(loss_graph(twin), twin_opt), train(g, opt))


@copiers
def test_a_graph_or_step_is_refused(copied):
    g = tiny_mlp()
    for running in (g, g.compile()):
        with pytest.raises(TypeError, match="cannot be pickled or copied"):
            copied(running)
