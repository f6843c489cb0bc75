"""Written-out forms become our fused ops and stay eager's, and forms that differ do not."""

from collections import Counter
from math import inf, pi, sqrt

import pytest
import torch
from support.lowered import assert_like_eager, run_lowered
from torch.nn import functional

from graph.torch import lowering
from graph.torch.rewrites import rewrite

FUSED = "scaled_dot_product_attention"


@pytest.fixture
def rewritten(monkeypatch):
    """Checks a function against eager, and gives the calls that were lowered, by name."""
    programs = []

    def spy(program):
        programs.append(rewrite(program))
        return programs[-1]

    def check(fn, *args, compare=assert_like_eager):
        programs.clear()
        compare(fn, *args)
        calls = {}
        for call in programs[0].calls:
            calls.setdefault(str(call.op).removeprefix("aten.").split(".")[0], []).append(call)
        return calls

    monkeypatch.setattr(lowering, "rewrite", spy)
    return check


def cases(table):
    return pytest.mark.parametrize("fn", table.values(), ids=table)


def floats(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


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
def test_a_written_out_layer_is_one_call(rewritten, name, fn):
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
def test_a_near_miss_stays_as_it_is_written(rewritten, fn):
    assert not rewritten(fn, *floats((2, 6, 6), 6, 6)).keys() & LAYERS.keys()


def test_a_weight_for_each_row_stays_outside_the_norm(rewritten):
    calls = rewritten(layer_norm, *floats((2, 6, 6), (6, 1), (2, 1, 6)))
    assert calls.keys() == {"layer_norm", "mul", "add"}


def padding():
    """True where a key may be seen. The first row of the batch has one query that sees none."""
    seen = torch.rand(2, 1, 5, 5, generator=torch.Generator().manual_seed(1)) < 0.6
    seen |= torch.eye(5, dtype=torch.bool)
    blind = seen.clone()
    blind[0, 0, 2] = False
    return seen, blind


def attend(change, dim=-1):
    """`change` takes the scores, a float bias and the two masks of `padding`."""
    return lambda q, k, v, *more: change(q @ k.transpose(-1, -2), *more).softmax(dim) @ v


def in_one_batch(q, k, v, bias, seen, blind):
    q, k, v = (it.reshape(8, 5, -1) for it in (q, k, v))
    scores = torch.bmm(q * 0.5, k.mT).view(2, 4, 5, 5).masked_fill(~seen, -inf)
    return torch.bmm(functional.softmax(scores.view(8, 5, 5), -1, dtype=torch.float32), v)


def by_baddbmm(q, k, v, bias, seen, blind):
    return torch.baddbmm(bias, q[0], k[0].mT, beta=2, alpha=0.3).softmax(2).bmm(v[0])


def by_einsum(q, k, v, bias, seen, blind):
    q, k, v = (it.transpose(1, 2) for it in (q, k, v))
    scores = torch.einsum("b q h d, b k h d -> b h q k", q, k) / 3 + bias
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1), v)


ATTENTION = {
    "plain": attend(lambda s, bias, seen, blind: s),
    "a bias with a gradient": attend(lambda s, bias, seen, blind: bias + s / 2),
    "a scale after the bias": attend(lambda s, bias, seen, blind: (s - bias) * 0.3),
    "a learned temperature": attend(lambda s, bias, seen, blind: s / bias[:, :1, :1].exp()),
    "-inf": attend(lambda s, bias, seen, blind: (s * 0.5).masked_fill(seen == 0, -inf)),
    "in place": attend(lambda s, bias, seen, blind: s.mul_(0.5).masked_fill_(~seen, -inf)),
    "where, and a bias": attend(lambda s, bias, seen, blind: torch.where(seen, s, -inf) + bias),
    "two masks": attend(
        lambda s, _, seen, blind: s.where(seen, -inf).where(seen.transpose(2, 3), -inf)
    ),
    "a blind query": attend(lambda s, bias, seen, blind: s.masked_fill(~blind, -1e9) / 2),
    "a blind query, added": attend(lambda s, bias, seen, blind: s - 3e38 * ~blind),
    "one batch axis": in_one_batch,
    "baddbmm": by_baddbmm,
    "einsum": by_einsum,
    "no batch": lambda q, k, v, *_: (q[0, 0] @ k[0, 0].T).softmax(1) @ v[0, 0],
    "one key head": lambda q, k, v, *_: (q @ k[:, :1].mT).softmax(3) @ v[:, :1],
}


def attention_operands():
    return *floats((2, 4, 5, 6), (2, 4, 5, 6), (2, 4, 5, 3), (4, 5, 5)), *padding()


@cases(ATTENTION)
def test_written_out_attention_is_fused(rewritten, fn):
    calls = rewritten(fn, *attention_operands())
    assert FUSED in calls
    assert not calls.keys() & {"softmax", "matmul", "bmm", "einsum"}


def with_its_weights(q, k, v, *_):
    weights = (q @ k.transpose(2, 3)).softmax(-1)
    return weights @ v, weights


NOT_ATTENTION = {
    "over the queries": attend(lambda s, bias, seen, blind: s, dim=-2),
    "a mild fill": attend(lambda s, bias, seen, blind: s.masked_fill(~seen, -3.0)),
    "a fill made mild": attend(lambda s, _, seen, blind: s.masked_fill(~seen, -1e9) * 1e-9),
    "a fill turned over": attend(lambda s, _, seen, blind: -s.masked_fill(~seen, -1e9)),
    "a bias below the fill": attend(lambda s, _, a, b: s.masked_fill(~a, -1e9) - 1e12 * a),
    "capped scores": attend(lambda s, bias, seen, blind: s.tanh()),
    "a factor for each key": attend(lambda s, bias, seen, blind: s * bias),
    "a bias of the scores": attend(lambda s, bias, seen, blind: s + s.abs()),
    "detached scores": attend(lambda s, bias, seen, blind: s.detach() + bias),
    "transposed weights": lambda q, k, v, *_: torch.einsum(
        "bhqk,bhqd->bhkd", (q @ k.transpose(2, 3)).softmax(-1), v
    ),
    "weights that are returned": with_its_weights,
}


@cases(NOT_ATTENTION)
def test_what_is_nearly_attention_stays_as_it_is_written(rewritten, fn):
    assert FUSED not in rewritten(fn, *attention_operands())


def test_dropout_of_the_weights_is_the_fused_ops(rewritten):
    def weights(q, k, v):
        return functional.dropout((q @ k.mT).softmax(-1), 0.25) @ v

    zeros, results = torch.zeros(1, 64, 4), []
    calls = rewritten(
        weights,
        (zeros, zeros, torch.eye(64)[None]),
        compare=lambda *args: results.append(run_lowered(*args)[0]),
    )
    assert calls[FUSED][0].args["dropout_p"] == 0.25
    assert results[0].unique().tolist() == pytest.approx([0, 1 / 64 / 0.75])
    assert (results[0] == 0).float().mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(("diagonal", "is_causal"), [(0, True), (1, False)])
@pytest.mark.parametrize("fill", [-inf, -1e9])
def test_a_constant_causal_mask_becomes_the_flag(rewritten, diagonal, is_causal, fill):
    fn = attend(lambda s, *_: s.masked_fill(torch.ones(5, 5).tril(diagonal) == 0, fill))
    calls = rewritten(fn, *attention_operands())
    args = calls[FUSED][0].args
    assert (args["is_causal"], args["attn_mask"] is None) == (is_causal, is_causal)
    assert "where" not in calls


@pytest.mark.parametrize(
    ("repeat", "grouped"),
    [
        (lambda x: x[:, :, None].expand(2, 2, 2, 5, 6).reshape(2, 4, 5, 6), True),
        (lambda x: x.repeat_interleave(2, dim=1), True),
        (lambda x: x[:, None].expand(2, 2, 2, 5, 6).reshape(2, 4, 5, 6), False),
        (lambda x: x.repeat(1, 2, 1, 1), False),
    ],
)
def test_keys_that_are_repeated_head_by_head_are_read_once(rewritten, repeat, grouped):
    def fn(q, k, v):
        return (q @ repeat(k).transpose(2, 3)).softmax(-1) @ repeat(v)

    (call,) = rewritten(fn, *floats((2, 4, 5, 6), (2, 2, 5, 6), (2, 2, 5, 6)))[FUSED]
    assert call.args["key"].shape[1] == (2 if grouped else 4)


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
def test_rotary_embedding_on_any_tables(rewritten, fn, learned, fused):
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
def test_log_probabilities_of_chosen_classes(rewritten, fn, fused):
    targets = torch.tensor([[0, 3, 2, 1], [2, 2, 0, 3]])
    assert ("cross_entropy_loss" in rewritten(fn, *floats((2, 4, 4)), targets)) == fused


def test_repeated_and_empty_work_is_dropped_but_no_random_draw(rewritten):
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
def test_only_the_rows_that_are_read_are_computed(rewritten, fn, rows):
    seen = torch.ones(6, 6, dtype=torch.bool).triu(-2)
    calls = rewritten(fn, *floats((2, 6, 4), (4, 4)), seen)
    assert [it.results[0].shape[1] for it in calls["linear"]] == rows


@pytest.mark.parametrize(("diagonal", "queries"), [(0, 5), (0, 3), (9, 5), (-1, 5)])
def test_padding_is_taken_apart_from_a_constant_mask(rewritten, diagonal, queries):
    def fn(q, k, v, bias, seen, blind):
        mask = torch.ones(queries, 5, dtype=torch.bool).tril(diagonal) & seen[:, :, 1:2]
        return functional.scaled_dot_product_attention(q[:, :, :queries], k, v, mask)

    args = rewritten(fn, *attention_operands())[FUSED][0].args
    assert args["is_causal"] == (diagonal == 0)
    assert args["attn_mask"].shape == (2, 1, 5 if diagonal < 0 else 1, 5)


def test_a_gradient_taken_inside_the_function_follows_the_calls_as_written(rewritten):
    def fn(x):
        gate, twin, turned = x.sigmoid(), x.clone(), x.T
        total = (x * gate).sum() + (x * twin).sum() + (turned.T * x.exp())[0].sum()
        return torch.autograd.grad(total, (gate, twin, turned), create_graph=True)

    assert "silu" not in rewritten(fn, *floats((4, 3)))


def test_fused_forms_have_second_derivatives(rewritten):
    def fn(x, cos, sin):
        q = x * cos + rotate_half(x) * sin
        out = tanh_gelu((q @ x.mT).softmax(-1) @ x)
        return torch.autograd.grad(out[:, 0].sum(), x, create_graph=True)

    x, cos, sin = floats((2, 5, 6), (5, 6), (5, 6))
    calls = rewritten(fn, x, cos.detach(), sin.detach())
    assert {"rotate_halves", FUSED, "gelu"} <= calls.keys()
