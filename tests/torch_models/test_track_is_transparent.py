"""Under `Arena.track`, PyTorch computes and refuses what it does without."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import allow_mutation_on_saved_tensors, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from arena import Arena


class Scaled(torch.autograd.Function):
    """It reads an attribute of a saved parameter, as libraries for quantised weights do."""

    @staticmethod
    def forward(ctx, x, weight):
        out = x * weight.sum()
        ctx.save_for_backward(weight, None, out)
        return out

    @staticmethod
    def backward(ctx, grad):
        weight, _, out = ctx.saved_tensors
        return grad * weight.scale + out, None


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_forward(x)
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def jvp(ctx, tangent):
        (x,) = ctx.saved_tensors
        return 2 * x * tangent


class Marked(torch.Tensor):
    pass


def gradients(model, loss):
    return torch.autograd.grad(loss.sum(), [*model.parameters()])


def second_order(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return gradients(model.linear1, slope.square())


def custom_function(model, x):
    model.linear1.weight.scale = 3.0
    return gradients(model, Scaled.apply(model(x), model.linear1.weight))


def forward_mode(model, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        return [forward_ad.unpack_dual(Squared.apply(model.linear1(dual))).tangent.detach()]


def replaced_data(model, x):
    loss = model(x)
    model.linear1.weight.data = 2 * model.linear1.weight.data
    return gradients(model, loss)


def fast_path(model, x):
    """PyTorch leaves it, for other bits, if a module has hooks."""
    with torch.no_grad(), torch.profiler.profile() as profile:
        out = model.eval()(x)
    assert "aten::_transformer_encoder_layer_fwd" in {it.name for it in profile.events()}
    return [out]


def unusual_tensors(model, x):
    out = model(x)[0]
    sparse = torch.sparse.mm(torch.eye(5).to_sparse(), out)
    return gradients(model, sparse.as_subclass(Marked).sin()[1:].cos() + out[:0].exp().sum())


def in_place(model, x):
    out = model(x) * 1
    out[:, 1:].sigmoid_()
    return gradients(model, sum(torch._foreach_exp([out, out * 2])))


def inner_hooks(model, x):
    with allow_mutation_on_saved_tensors():
        hidden = model(x) * 1
        loss = hidden.sin()
        hidden.add_(1)
        return gradients(model, loss)


def checkpointed(reentrant):
    def run(model, x):
        checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).square().sum().backward()
        return [it.grad for it in model.parameters()]

    return run


def compiled(backend):
    def run(model, x):
        def function(x):
            hidden = model.linear1(x).sin()
            torch._dynamo.graph_break()
            return hidden.cos() * torch.func.grad(lambda x: x.sin().sum())(x).sum()

        torch.compiler.reset()
        return gradients(model.linear1, torch.compile(function, backend=backend)(x))

    return run


PROGRAMS = {
    "dropout": lambda model, x: gradients(model, model(x).square()),
    "autocast": lambda model, x: gradients(model, torch.autocast("cpu")(model)(x).square()),
    "torch.func": lambda model, x: [torch.func.grad(lambda x: model(x).square().sum())(x)],
    "copies": lambda model, x: [pickle.loads(pickle.dumps(copy.deepcopy(model)))(x)],
    "inference": lambda model, x: [torch.inference_mode()(model)(x)],
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "aot_eager": compiled("aot_eager"),
    "pinarena": compiled("pinarena"),
    **{it.__name__: it for it in (second_order, custom_function, replaced_data, fast_path)},
    **{it.__name__: it for it in (unusual_tensors, in_place, inner_hooks, forward_mode)},
}


def outcome(program, arena=None, around=nullcontext):
    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(3, 5, 8)
    with around(), arena.track(model) if arena else nullcontext():
        return program(model, x)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_bits_and_no_pin_left(name):
    a = Arena(poison=True)
    expected, tracked = outcome(PROGRAMS[name]), outcome(PROGRAMS[name], a)
    assert all(torch.equal(*pair) for pair in zip(tracked, expected, strict=True))
    del tracked
    a.assert_unpinned()


def written(target):
    def run(model, x):
        hidden = model(x)
        out = hidden[1:].sin().exp()
        with torch.no_grad():
            {"input": x, "view": hidden, "output": out, "weight": model.linear1.weight}[
                target
            ].add_(1)
        out.sum().backward()

    return run


def twice(model, x):
    loss = model(x).sum()
    loss.backward()
    loss.backward()


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (written("view"), "modified by an inplace operation.*is at version 1; expected version 0"),
        (written("output"), "modified by an inplace operation"),
        (written("weight"), "modified by an inplace operation"),
        (twice, "backward through the graph a second time"),
    ],
)
def test_the_same_refusals(program, words):
    for arena in (None, Arena()):
        with pytest.raises(RuntimeError, match=words):
            outcome(program, arena)


def test_a_write_in_place_names_the_node_and_the_line_that_saved():
    with pytest.raises(RuntimeError, match=r"saved by SinBackward0 at .*transparent.py:\d+"):
        outcome(written("view"), Arena())


def test_hooks_around_it_still_take_effect_and_what_they_keep_is_pinned():
    def halved():
        return saved_tensors_hooks(
            lambda t: (t.dtype, t.detach().half()), lambda it: it[1].to(it[0])
        )

    a, whole, program = Arena(), Arena(), PROGRAMS["dropout"]
    assert all(map(torch.equal, outcome(program, a, halved), outcome(program, None, halved)))
    assert not all(map(torch.equal, outcome(program, a, halved), outcome(program, whole)))
    assert a.stats().pinned_high_water > 0
    a.assert_unpinned()
    with pytest.raises(RuntimeError, match="support saved tensor hooks"):
        outcome(PROGRAMS["torch.func"], a, halved)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_compiled_optimizer_is_not_compiled_again_at_each_step():
    a, model, graphs = Arena(), nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = torch.compile(optimizer.step, backend=lambda it, _: graphs.append(it) or it)
    for _ in range(3):
        with a.track(model):
            model(torch.ones(4)).backward()
            step()
    assert len(graphs) == 1


def test_a_compiled_step_says_that_it_is_not_tracked():
    import graph.torch  # it refuses versions of PyTorch on which the other tests here run

    model = nn.Linear(4, 1)
    step = graph.torch.compile_step(lambda x: model(x).sum(), torch.optim.SGD(model.parameters()))
    with pytest.raises(Exception, match=r"in place of Arena\.track"), Arena().track(model):
        step(torch.ones(2, 4))
