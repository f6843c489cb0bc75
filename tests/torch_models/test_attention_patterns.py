"""Written-out attention becomes the fused op and stays eager's, and forms that differ do not."""

from math import inf

import pytest
import torch
from support.lowered import run_lowered
from support.patterns import FUSED, cases, floats, rewritten
from torch.nn import functional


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
def test_written_out_attention_is_fused(fn):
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
def test_what_is_nearly_attention_stays_as_it_is_written(fn):
    assert FUSED not in rewritten(fn, *attention_operands())


def test_dropout_of_the_weights_is_the_fused_ops():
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
def test_a_constant_causal_mask_becomes_the_flag(diagonal, is_causal, fill):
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
def test_keys_that_are_repeated_head_by_head_are_read_once(repeat, grouped):
    def fn(q, k, v):
        return (q @ repeat(k).transpose(2, 3)).softmax(-1) @ repeat(v)

    (call,) = rewritten(fn, *floats((2, 4, 5, 6), (2, 2, 5, 6), (2, 2, 5, 6)))[FUSED]
    assert call.args["key"].shape[1] == (2 if grouped else 4)


@pytest.mark.parametrize(("diagonal", "queries"), [(0, 5), (0, 3), (9, 5), (-1, 5)])
def test_padding_is_taken_apart_from_a_constant_mask(diagonal, queries):
    def fn(q, k, v, bias, seen, blind):
        mask = torch.ones(queries, 5, dtype=torch.bool).tril(diagonal) & seen[:, :, 1:2]
        return functional.scaled_dot_product_attention(q[:, :, :queries], k, v, mask)

    args = rewritten(fn, *attention_operands())[FUSED][0].args
    assert args["is_causal"] == (diagonal == 0)
    assert args["attn_mask"].shape == (2, 1, 5 if diagonal < 0 else 1, 5)
