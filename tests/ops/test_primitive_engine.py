"""An engine with only the primitives runs every op, and trains."""

import numpy as np
import pytest
from resnet import ResNet
from support.models import (
    assert_clean,
    assert_same_bits,
    builder,
    images,
    tiny_gpt,
    tokens,
    uncompiled_step,
    weights,
)
from support.primitives import PrimitiveEngine, definitions_in

from graph import GraphError, Parameter, nn, ops, optim, verify

COMPILED = pytest.mark.parametrize("compiled", [False, True], ids=["uncompiled", "compiled"])


def step_of(g, opt, compiled):
    return g.compile(opt) if compiled else uncompiled_step(g, opt)


def test_it_refuses_a_fused_kernel():
    class Boastful(PrimitiveEngine):
        def supports(self, kernel, dtype):
            return True

    b = builder(Boastful)
    with pytest.raises(NotImplementedError, match="softmax is not a primitive"):
        b.build(ops.softmax(b.input("x"))).forward(np.ones(3))


@pytest.mark.slow
def test_every_op_passes_parity():
    reports = verify.parity(engine=PrimitiveEngine)
    assert reports.ok, reports


def gpt(engine):
    g = tiny_gpt(engine, dropout=0.1)
    return g, optim.AdamW(g.parameters(), lr=0.01, max_grad_norm=1.0), tokens(0)


def resnet(engine):
    b = builder(engine)
    model = ResNet((4, 6), depth=1, classes=4, channels=4, large=True)
    g = b.build(ops.cross_entropy(model(b.input("x")), b.input("y")))
    return g, optim.SGD(g.parameters(), lr=0.02, momentum=0.9), images(0, side=15)


@COMPILED
@pytest.mark.parametrize("model", [gpt, resnet])
def test_a_model_follows_the_native_losses(model, compiled):
    def losses(engine):
        nn.manual_seed(0)
        g, opt, batch = model(engine)
        step = step_of(g, opt, compiled)
        found = [step(**batch) for _ in range(8)]
        g.training = False  # The last loss has no dropout, and uses the running statistics.
        found.append(g.compile()(**batch))
        assert_clean(g.arena)
        return found

    found = losses(PrimitiveEngine)
    assert found[7] < 0.7 * found[0]
    np.testing.assert_allclose(found, losses("native"), rtol=1e-4)


OPTIMIZERS = [
    (optim.SGD, {"weight_decay": 0.1, "maximize": True}),
    (optim.SGD, {"momentum": 0.8, "dampening": 0.3, "max_grad_norm": 0.5}),
    (optim.SGD, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1, "no_decay": ["bias"]}),
    (optim.AdamW, {"weight_decay": 0.1, "no_decay": ["bias"], "max_grad_norm": 1e3}),
    (optim.AdamW, {"betas": (0.5, 0.1), "amsgrad": True, "maximize": True, "max_grad_norm": 0.5}),
]


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_updates_match_the_fused_kernels(kind, options):
    def trained(engine, compiled):
        b, rng = builder(engine), np.random.default_rng(0)
        w, bias = Parameter(rng.normal(size=(3, 5)), "weight"), Parameter(np.ones(()), "bias")
        g = b.build(ops.sin(b.input("x") * w + bias).sum())
        opt = kind(g.parameters(), lr=0.05, **options)
        step = g.compile(opt, accumulate=2) if compiled else None
        for call in range(8):
            x = rng.normal(size=5)
            if compiled:
                step(x)
                continue
            g.forward(x)
            g.backward(0.5)
            if call % 2:
                opt.step()
                opt.zero_grad()
        return weights(g)

    for compiled in (False, True):
        for got, want in zip(trained(PrimitiveEngine, compiled), trained("native", compiled)):
            np.testing.assert_allclose(got, want, 1e-12, strict=True)


def test_the_profile_names_the_definition_of_an_update():
    g, opt, batch = gpt(PrimitiveEngine)
    named = definitions_in(g.compile(opt).profile(**batch).rows)
    fused = {"embedding", "layer_norm", "attention", "dropout", "cross_entropy"}
    assert named == {"sum_squares", "adamw", *fused}


@COMPILED
@pytest.mark.parametrize("bad", [{"x": -1}, {"y": -19}, {"y": 2**40}])
def test_a_bad_index_gives_the_native_error(bad, compiled):
    def message(engine):
        g, opt, batch = gpt(engine)
        step = step_of(g, opt, compiled)
        for _ in range(2):
            step(**batch)
        before = weights(g)
        for name, index in bad.items():
            batch[name][1, 2] = index
        with pytest.raises(GraphError) as caught:
            step(**batch)
        assert isinstance(caught.value, IndexError)
        assert_same_bits(weights(g), before)
        assert_clean(g.arena)
        return str(caught.value)

    assert message(PrimitiveEngine) == message("native")


def test_a_definition_pins_its_operands_under_its_own_node():
    b, x = builder(PrimitiveEngine), np.ones((2, 64, 8), "float32")
    given = b.input("x", requires_grad=True)
    g = b.build(ops.attention(given, given, given, 2))
    for _ in range(3):  # The later calls are replayed.
        g.forward(x)
        assert "attention#0" in str(g.report())
        assert g.arena.stats().pinned_bytes == x.nbytes  # The far larger scores are not kept.
        g.arena.reset(retain=True)
        np.testing.assert_allclose(g.backward(x)["x"], x, 1e-6)
        assert_clean(g.arena)


def test_running_statistics_move_once_for_each_use_and_never_under_a_backward():
    def observed(engine):
        b, norm, batch = builder(engine), nn.BatchNorm2d(4, dtype="float64"), images(0, dtype="f8")
        x = b.input("x", requires_grad=True)
        y = norm(ops.square(norm(x))).sum()
        training, evaluating = b.build(y), b.build(y)
        evaluating.training = False
        grads = []
        for _ in range(3):
            evaluating.forward(batch["x"])
            training.forward(batch["x"])
            grads.append(evaluating.backward()["x"])
        return *grads, norm.running_mean.data, norm.running_var.data

    for got, want in zip(observed(PrimitiveEngine), observed("native")):
        np.testing.assert_allclose(got, want, 1e-12)
