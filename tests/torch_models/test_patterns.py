"""Written-out forms become our fused ops and stay eager's, and forms that differ do not."""

from collections import Counter
from math import pi, sqrt

import pytest
import torch
from support.lowered import run_lowered
from support.patterns import FUSED, cases, floats, rewritten
from torch.nn import functional


def without_gradient(fn, x):
    with torch.no_grad():
        return fn(x)


def mean(x, dim=-1):
    return x.mean(dim, keepdim=True)


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(sqrt(2 / pi) * (x + cubic * x.pow(3.0))))


def layer_norm(x, w, b):
    variance = mean((x - mean(x)).pow(2))
    return w * ((x - mean(x)) / torch.sqrt(variance + 1e-3)) + b


def variance(x, **options):
    return x.var(-1, keepdim=True, **options) + 0.1


LAYERS = {
    "gelu": [
        lambda x, w, b: tanh_gelu(x * w),
        lambda x, w, b: x * 0.5 * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))),
        lambda x, w, b: x * ((torch.tanh((x + x * x * x * 0.044715) * sqrt(2 / pi)) + 1) / 2),
        lambda x, w, b: x * 0.5 * (1.0 + torch.erf(x / sqrt(2.0))),
        lambda x, w, b: 0.5 * (x * (1 + torch.erf(x / torch.tensor(2.0).sqrt()))),
    ],
    "silu": [lambda x, w, b: x.sigmoid() * x, lambda x, w, b: x / (1 + torch.exp(-x))],
    "rms_norm": [
        lambda x, w, b: w * (x.float() * torch.rsqrt(mean(x.float().pow(2)) + 1e-2)).type_as(x),
        lambda x, w, b: w.view(1, 1, 6) * x / (mean(x * x) + 1e-2).sqrt(),
        lambda x, w, b: x * (1 / (mean(x.square(), (-1, 1)) + 0.5) ** 0.5),
    ],
    "layer_norm": [
        layer_norm,
        lambda x, w, b: w * (x - mean(x)) / variance(x, unbiased=False).sqrt() + b,
        lambda x, w, b: b + (x - mean(x)) * variance(x, correction=0).rsqrt(),
    ],
    "log_softmax": [lambda x, w, b: x - x.logsumexp(1, keepdim=True)],
}


@pytest.mark.parametrize(
    ("name", "fn"), [(name, fn) for name, forms in LAYERS.items() for fn in forms]
)
def test_a_written_out_layer_is_one_call(name, fn):
    calls = rewritten(fn, *floats((2, 6, 6), 6, 6))
    counts = Counter({op: len(it) for op, it in calls.items() if op not in ("view", "reshape")})
    assert counts in ({name: 1}, {name: 1, "mul": name == "gelu"})


def with_its_inner_value(x, w, b):
    inner = x.sigmoid()
    return x * inner, inner


NOT_LAYERS = {
    "another constant": lambda x, w, b: tanh_gelu(x, 0.045),
    "another scale": lambda x, w, b: 0.5 * x * (1 + torch.erf(x / 1.414)),
    "another tensor": lambda x, w, b: x * (x + w).sigmoid(),
    "a detached gate": lambda x, w, b: x * x.detach().sigmoid(),
    "a gate with no gradient": lambda x, w, b: x * without_gradient(torch.sigmoid, x),
    "a gate in float64": lambda x, w, b: x * x.double().sigmoid(),
    "an inner value that is read": with_its_inner_value,
    "another axis": lambda x, w, b: x * torch.rsqrt(mean(x * x, 1) + 0.1),
    "an axis that is dropped": lambda x, w, b: x[0] * torch.rsqrt(x[0].pow(2).mean(-1) + 0.1),
    "eps outside the root": lambda x, w, b: x / (mean(x * x).sqrt() + 0.1) ** 2,
    "an unbiased variance": lambda x, w, b: (x - mean(x)) / variance(x).sqrt(),
    "two axes": lambda x, w, b: (x - mean(x, (1, 2))) / variance(x, correction=0).sqrt(),
    "a subtraction of twice the sum": lambda x, w, b: x.sub(x.logsumexp(1, True), alpha=2),
}


@cases(NOT_LAYERS)
def test_a_near_miss_stays_as_it_is_written(fn):
    assert not rewritten(fn, *floats((2, 6, 6), 6, 6)).keys() & LAYERS.keys()


def test_a_weight_for_each_row_stays_outside_the_norm():
    calls = rewritten(layer_norm, *floats((2, 6, 6), (6, 1), (2, 1, 6)))
    assert calls.keys() == {"layer_norm", "mul", "add"}


def rotate_half(x):
    return torch.cat((-x[..., 3:], x[..., :3]), -1)


def by_halves(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[..., :3], sin[..., :3]
    return torch.cat((a * cos - b * sin, a * sin + b * cos), -1)


@pytest.mark.parametrize(
    ("fn", "learned", "fused"),
    [
        (lambda x, cos, sin: x * cos + rotate_half(x) * sin, False, True),
        (by_halves, False, True),
        (lambda x, cos, sin: x * cos + rotate_half(x) * sin, True, False),
        (lambda x, cos, sin: x * cos - rotate_half(x) * sin, False, False),
        (lambda x, c, s: x * c + torch.cat((-x[..., :3], x[..., 3:]), -1) * s, False, False),
        (lambda x, c, s: x * c + torch.cat((-x[..., 1::2], x[..., ::2]), -1) * s, False, False),
    ],
)
def test_rotary_embedding_on_any_tables(fn, learned, fused):
    x, *tables = floats((2, 5, 4, 6), (5, 6), (2, 1, 5, 6))
    tables = [it.requires_grad_(learned) for it in tables]
    calls = rewritten(lambda x, *tables: fn(x.transpose(1, 2), *tables), x, *tables)
    assert ("rotate_halves" in calls) == fused


@pytest.mark.parametrize(
    ("fn", "fused"),
    [
        (lambda x, y: functional.nll_loss(x.log_softmax(1), y, x.new_ones(4).cumsum(0)), True),
        (lambda x, y: functional.nll_loss(x.log_softmax(-1).view(-1, 4), y.view(-1)), True),
        (lambda x, y: functional.nll_loss(x.log_softmax(1), y, None, None, 2, None, "sum"), True),
        (lambda x, y: x.log_softmax(-1).gather(2, y[..., None]), True),
        (lambda x, y: functional.nll_loss(x.log_softmax(-1), y), False),
        (lambda x, y: functional.nll_loss(x.log_softmax(1).view(-1, 4), y.view(-1)), False),
        (lambda x, y: x.log_softmax(1).gather(2, y[..., None]), False),
        (lambda x, y: x.log_softmax(2).gather(2, y[:, :2, None]), False),
    ],
)
def test_log_probabilities_of_chosen_classes(fn, fused):
    targets = torch.tensor([[0, 3, 2, 1], [2, 2, 0, 3]])
    assert ("cross_entropy_loss" in rewritten(fn, *floats((2, 4, 4)), targets)) == fused


def test_repeated_and_empty_work_is_dropped_but_no_random_draw():
    def fn(x):
        cached = torch.cat([x.new_zeros(0), x.contiguous().clone()])
        return cached.exp() + x.exp() * 1.0 + functional.dropout(x, 0.0), x * 0.0, x * -0.0

    calls = rewritten(fn, *floats(3))
    assert {op: len(it) for op, it in calls.items()} == {"exp": 1, "add": 2, "mul": 2}
    a, b = run_lowered(lambda x: [functional.dropout(x), functional.dropout(x)], (torch.ones(99),))[
        0
    ]
    assert not torch.equal(a, b)


def encoder_layer(x, w, seen, is_causal=False):
    q = functional.linear(x, w).view(2, 6, 2, 2).transpose(1, 2)
    heads = x.view(2, 6, 2, 2).permute(0, 2, 1, 3)
    mask = None if is_causal else seen
    mixed = functional.scaled_dot_product_attention(q, heads, heads, mask, is_causal=is_causal)
    x = functional.layer_norm(x + mixed.transpose(1, 2).reshape(2, 6, 4), [4], w[0])
    return x + functional.gelu(functional.linear(x, w, w[1])) * w[2]


@pytest.mark.parametrize(
    ("fn", "rows"),
    [
        (lambda *args: encoder_layer(*args)[:, 0], [1, 1]),
        (lambda *args: encoder_layer(*args)[:, -3:-1], [2, 2]),
        (lambda *args: encoder_layer(*args, is_causal=True)[:, -1], [6, 1]),
        (lambda *args: encoder_layer(*args)[:, 1:], [6, 6]),
        (lambda *args: encoder_layer(*args)[:, :3:2], [6, 6]),
        (lambda *args: encoder_layer(*args)[..., 1], [6, 6]),
        (lambda *args: ((y := encoder_layer(*args))[:, 0], y[:, 1]), [6, 6]),
        (lambda *args: ((y := encoder_layer(*args))[:, 0], y), [6, 6]),
        (lambda *args: encoder_layer(*args).reshape(2, 4, 6)[:, 0], [6, 6]),
    ],
)
def test_only_the_rows_that_are_read_are_computed(fn, rows):
    seen = torch.ones(6, 6, dtype=torch.bool).triu(-2)
    calls = rewritten(fn, *floats((2, 6, 4), (4, 4)), seen)
    assert [it.results[0].shape[1] for it in calls["linear"]] == rows


def test_a_gradient_taken_inside_the_function_follows_the_calls_as_written():
    def fn(x):
        gate, twin, turned = x.sigmoid(), x.clone(), x.T
        total = (x * gate).sum() + (x * twin).sum() + (turned.T * x.exp())[0].sum()
        return torch.autograd.grad(total, (gate, twin, turned), create_graph=True)

    assert "silu" not in rewritten(fn, *floats((4, 3)))


def test_fused_forms_have_second_derivatives():
    def fn(x, cos, sin):
        q = x * cos + rotate_half(x) * sin
        out = tanh_gelu((q @ x.mT).softmax(-1) @ x)
        return torch.autograd.grad(out[:, 0].sum(), x, create_graph=True)

    x, cos, sin = floats((2, 5, 6), (5, 6), (5, 6))
    calls = rewritten(fn, x, cos.detach(), sin.detach())
    assert {"rotate_halves", FUSED, "gelu"} <= calls.keys()
