"""Every op in bfloat16: it computes in float32, rounds once, and pins two bytes an element."""

from dataclasses import replace

import numpy as np
import pytest
from support.ways import WAYS, builder_for, forward_of

from graph import Builder, Parameter, nn, ops, optim, scan
from graph.core.registry import REGISTRY
from graph.engines.dtypes import FLOAT32, FLOAT64, bfloat16
from graph.verify.run_sample import as_tuple, trials


def narrow(x):
    return np.asarray(x).astype(bfloat16())


def draw(*shape, seed=0):
    return narrow(np.random.default_rng(seed).normal(size=shape))


def same(got, want):
    assert got.dtype == want.dtype and got.shape == want.shape
    np.testing.assert_array_equal(got.astype(FLOAT64), want.astype(FLOAT64))


def evaluate(function, *arrays, way="walked"):
    b = builder_for(way)
    g = b.build(function(*[b.input(f"x{i}", x.dtype) for i, x in enumerate(arrays)]))
    run = forward_of(g, way)
    return [run(*arrays) for _ in range(2)][-1]


def results(trial, inputs):
    b = Builder(seed=0)
    outputs = replace(trial, inputs=inputs).values(b)[1]
    return as_tuple(b.build(outputs).forward(**inputs))


@pytest.mark.parametrize("name", sorted(REGISTRY.keys() - {"astype"}))
def test_an_op_gives_its_float32_result_rounded_once(name):
    for trial in trials(REGISTRY[name], "float32", 0):
        floats = [key for key, x in trial.inputs.items() if x.dtype == FLOAT32]
        rounded = trial.inputs | {key: narrow(trial.inputs[key]) for key in floats}
        wide = rounded | {key: rounded[key].astype(FLOAT32) for key in floats}
        wanted = results(trial, wide)
        for got, want in zip(results(trial, rounded), wanted, strict=True):
            same(got, narrow(want) if floats and want.dtype == FLOAT32 else want)
        if len(floats) > 1 and name not in ("update_slice", "full_like"):  # they keep one's dtype
            for got, want in zip(results(trial, wide | {floats[0]: rounded[floats[0]]}), wanted):
                same(got, want)


@pytest.mark.parametrize(
    ("other", "dtype"),
    [
        (0.1, bfloat16()),
        (3, bfloat16()),
        ([0.5, 0.1], bfloat16()),
        (np.array([1, 2]), bfloat16()),
        (np.array([True, False]), bfloat16()),
        (np.ones(2, FLOAT32), FLOAT32),
        (np.ones(2, FLOAT64), FLOAT64),
    ],
)
def test_only_a_wider_array_widens_a_result(other, dtype):
    assert evaluate(lambda x: x * other, draw(2)).dtype == dtype
    assert evaluate(lambda x: ops.where(x > 0, other, x), draw(2)).dtype == dtype
    if np.ndim(other):
        assert evaluate(lambda x: ops.concatenate([other, x]), draw(2)).dtype == dtype
        assert evaluate(lambda x: x @ other, draw(2)).dtype == dtype
    else:
        assert evaluate(lambda x: ops.stack([other, x[0]]), draw(2)).dtype == dtype


def test_a_python_float_is_rounded_for_a_comparison_and_not_for_arithmetic():
    assert evaluate(lambda x: x == 0.1, narrow([0.1])).all()
    x = draw(1000)
    same(evaluate(lambda x: x * 0.1, x), narrow(x.astype(FLOAT32) * np.float32(0.1)))


@pytest.mark.parametrize("way", [way for way in WAYS if way not in ("numpy", "primitive")])
def test_a_fused_chain_rounds_after_every_op(way):
    x, w, bias = draw(37, 300), draw(70, 300, seed=1), draw(70, seed=2)
    y = evaluate(ops.linear, x, w, bias)
    for step in (ops.gelu, lambda y: y * 3.3, lambda y: y + 1):
        y = evaluate(step, y)
    same(evaluate(lambda *given: ops.gelu(ops.linear(*given)) * 3.3 + 1, x, w, bias, way=way), y)


def test_a_compiled_step_still_fuses_and_makes_no_widened_copy():
    b, layer = Builder(), nn.Linear(256, 512, dtype="bfloat16")
    for dtype in (bfloat16(), FLOAT32):
        step = b.build(ops.gelu(layer(b.input(f"x_{dtype}", dtype))) * 2).compile()
        x = draw(1, 256).astype(dtype)
        assert step(x).dtype == dtype
        assert len(step.plan.trace.instructions) == 1
        assert step.plan.peak_bytes < layer.weight.data.nbytes / 8


def gradient_of(loss_of, p, way):
    g = builder_for(way).build(loss_of(p))
    for _ in range(3):  # the last is replayed
        p.grad = None
        g.forward()
        g.backward()
    return p.grad


MANY = 1000  # in bfloat16, a running sum of ones stops at 256
USES = {
    "broadcast": lambda p: (p * narrow(np.ones((MANY, 2)))).sum(),
    "reuse": lambda p: ops.stack([p] * MANY).sum(),
    "slices": lambda p: ops.stack([p[:2] for _ in range(MANY)]).sum(),
    "embedding": lambda p: ops.embedding(np.arange(2 * MANY) % 2, p.reshape(2, 1)).sum(),
    "take": lambda p: p[np.arange(2 * MANY) % 2].sum(),
    "batched matmul": lambda p: (narrow(np.ones((MANY, 1, 1, 2))) @ p.reshape(1, 2, 1)).sum(),
    "scan": lambda p: scan(lambda c, x: (c, x * p), 0.0, narrow(np.ones((MANY, 2))))[1].sum(),
}


@pytest.mark.parametrize("way", ["replayed", "numpy"])
@pytest.mark.parametrize("use", USES)
def test_a_gradient_is_summed_in_float32(use, way):
    same(gradient_of(USES[use], Parameter(draw(2)), way), narrow([MANY, MANY]))


@pytest.mark.parametrize("use", ["broadcast", "embedding", "batched matmul", "scan"])
def test_a_gradient_as_a_value_is_summed_in_float32(use):
    p = Parameter(draw(2))
    same(Builder().build(ops.grad(USES[use](p), p)).forward(), narrow([MANY, MANY]))


def test_a_number_as_a_carry_does_not_widen_a_scan():
    xs = narrow([1, 2, 3])
    same(evaluate(lambda xs: scan(lambda c, x: (c + x, x), 0.0, xs)[0], xs), narrow(6))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.conv2d(x, x[:4, :, :3, :3]),
        lambda x: ops.max_pool2d(x, 2),
        lambda x: ops.cumprod(x, -1),
        lambda x: ops.layer_norm(x),
        lambda x: ops.gelu(x),
        lambda x: x @ x,
    ],
)
def test_what_is_pinned_is_about_half_of_what_float32_pins(function):
    pinned = {}
    for dtype in (bfloat16(), FLOAT32):
        b = Builder()
        g = b.build(function(b.input("x", dtype, requires_grad=True)))
        for _ in range(2):
            g.forward(draw(8, 4, 64, 64))
            pinned.setdefault(dtype, []).append(b.arena.stats().pinned_bytes)
            g.release_saved()
    assert all(0 < a <= 0.52 * b for a, b in zip(pinned[bfloat16()], pinned[FLOAT32]))


@pytest.mark.parametrize("way", WAYS)
def test_a_narrow_cache_takes_float32_rows_in_place(way):
    cache, b = Parameter(narrow(np.zeros((2, 5, 3))), requires_grad=False), builder_for(way)
    new = ops.update_slice(cache, b.input("rows", FLOAT32), b.input("at", "int64"), axis=1)
    run = forward_of(b.build(new.sum(), updates={cache: new}), way)
    rows = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(FLOAT32)
    for at in range(5):
        run(rows[:, at : at + 1], np.array(at))
    same(cache.data, narrow(rows))


@pytest.mark.parametrize(
    ("given", "held"), [(bfloat16(), bfloat16()), (FLOAT32, FLOAT32), (FLOAT64, FLOAT32)]
)
def test_an_input_of_a_mixed_model_is_float32_unless_it_is_narrow(given, held):
    b = Builder()
    x = b.input("x")
    g = b.build([x * Parameter(draw(2)), x * Parameter(np.ones(2, FLOAT32))])
    assert g.forward(np.ones(2, given))[0].dtype == held


def test_a_narrow_uniform_draw_stays_below_one():
    draws = Builder().build(ops.uniform(size=20_000, dtype="bfloat16")).forward()
    assert draws.dtype == bfloat16() and 0.99 < float(draws.max()) < 1


def test_a_bfloat16_scalar_serves_wherever_a_number_does():
    half, p = bfloat16().type(0.5), Parameter(np.array([-2.0]))
    g = Builder().build(ops.leaky_relu(p, half), ops.hadamard(p, half))
    assert [it.item() for it in g.forward()] == [-1, -1]
    opt = optim.Adam([p], half, (half, half), max_grad_norm=half)
    assert repr((opt.lr, opt.betas, opt.max_grad_norm)) == "(0.5, (0.5, 0.5), 0.5)"
