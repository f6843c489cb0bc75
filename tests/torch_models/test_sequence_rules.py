"""The rules of attention and of recurrent networks, against eager PyTorch."""

from functools import partial
from math import inf

import pytest
import torch
from support.lowered import assert_like_eager, run_lowered
from support.torch_layers import assert_module_like_eager, assert_one_trace_serves, normal
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

import graph.torch
from graph import GraphError


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("q", "k", "v", "mask"),
    [
        ((), (), (), ()),
        ((2,), (2,), (1,), (2,)),
        ((2, 3), (2, 3), (2, 3), (1, 3)),
        ((2, 3), (2, 1), (2, 1), (2, 1)),
        ((2, 1), (3,), (), (3,)),
        ((2, 2, 3), (2, 1, 3), (1, 1), (1, 1, 3)),
        ((2, 2, 3), (2, 2, 3), (2, 2, 3), (2, 1, 1)),
        ((0, 3), (0, 3), (0, 3), ()),
    ],
)
def test_attention_broadcasts_its_batch_axes(q, k, v, mask):
    def forms(q, k, v, bias, seen):
        return attend(q, k, v, bias, scale=0.3), attend(q, k, v, seen)

    seen = torch.rand(*mask, 3, 5) < 0.6
    seen[..., 1, :] = False
    bias = torch.randn(*mask, 3, 5).where(seen, -inf).requires_grad_()
    assert_like_eager(forms, normal(*q, 3, 4), normal(*k, 5, 4), normal(*v, 5, 2), bias, seen)


@pytest.mark.parametrize("keys", [2, 4, 7])
def test_a_causal_mask_starts_at_the_top_left(keys):
    def forms(q, k, v, seen):
        causal = partial(attend, is_causal=True, enable_gqa=True)
        # PyTorch 2.14 refuses the flag beside a mask, but a rewrite makes that of this form.
        both = attend(q, k, k, seen & torch.ones(4, keys, dtype=bool).tril(), enable_gqa=True)
        return both, causal(q, k, v), causal(q[0], k[0], v[0, :1])

    q, k, v = normal(2, 4, 4, 3), normal(2, 2, keys, 3), normal(2, 2, keys, 5)
    assert_like_eager(forms, q, k, v, torch.rand(4, keys) < 0.7)


def test_attention_drops_weights_and_scales_the_rest():
    zeros, v = torch.zeros(1, 2, 50, 4), torch.eye(50).expand(1, 2, 50, 50).requires_grad_()
    weights, *_ = run_lowered(partial(attend, dropout_p=0.2), (zeros, zeros, v))
    torch.testing.assert_close(weights.unique(), torch.tensor([0, 1 / 50 / 0.8]))
    assert 0.17 < (weights == 0).float().mean() < 0.23


def _copies(model, loss, x):
    """The nodes that copy as much as the input holds, in one training step."""
    step = graph.torch.compile_step(loss, torch.optim.SGD(model.parameters()), fallback="error")
    step(x)
    return [
        it.label
        for it in step.plan.trace.instructions
        if it.kernel == "map" and str(it.params[0]) == "copy" and it.outs[0].size >= x.numel()
    ]


def test_heads_are_split_and_merged_without_a_copy():
    layers, x = nn.ModuleList([nn.Linear(8, 8) for _ in range(4)]), torch.randn(3, 5, 8)

    def loss(x):
        q, k, v = (layer(x).view(3, 5, 2, 4).transpose(1, 2) for layer in layers[:3])
        return layers[3](attend(q, k, v).transpose(1, 2).reshape(3, 5, 8)).square().sum()

    assert _copies(layers, loss, x) == []
    # With time first, the result and the three gradients are reordered. The operands never are.
    module = nn.MultiheadAttention(8, 2)
    copies = _copies(module, lambda x: module(x, x, x, need_weights=False)[0].square().sum(), x)
    assert 0 < len(copies) <= 5, copies


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, {"average_attn_weights": False}),
        ({"kdim": 3, "vdim": 3, "bias": False}, {"need_weights": False}),
        ({"add_bias_kv": True, "add_zero_attn": True}, {"need_weights": False}),
    ],
)
def test_multihead_attention(options, call):
    masks = {"key_padding_mask": torch.arange(5) >= torch.tensor([[5], [2]])}
    masks["attn_mask"] = torch.ones(3, 5).triu(1).bool()
    module, memory = nn.MultiheadAttention(4, 2, **options), normal(5, 2, options.get("kdim", 4))
    assert_module_like_eager(module, normal(3, 2, 4), memory, memory, kwargs=masks | call)


def test_a_transformer_with_masks():
    model = nn.Transformer(4, 2, 1, 1, 6, 0.0, batch_first=True)
    padding = torch.arange(5) >= torch.tensor([[5], [2]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks["tgt_mask"] = model.generate_square_subsequent_mask(3)
    assert_module_like_eager(model, normal(2, 5, 4), normal(2, 3, 4), kwargs=masks, atol=1e-4)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("module", "shapes"),
    [
        (nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), [(2, 5, 3), (4, 2, 4), (4, 2, 4)]),
        (nn.LSTM(3, 4, 2, False, proj_size=2, bidirectional=True), [(5, 3)]),
        (nn.LSTM(3, 4, 2, dropout=0.5).eval(), [(1, 2, 3)]),
        (nn.GRU(3, 4, 2, dropout=1.0), [(5, 2, 3), (2, 2, 4)]),
        (nn.GRU(3, 4, bias=False, bidirectional=True), [(5, 2, 3)]),
        (nn.RNN(3, 4, 2, bidirectional=True), [(5, 2, 3), (4, 2, 4)]),
        (nn.RNN(3, 4, 1, "relu", batch_first=True), [(2, 5, 3)]),
        (nn.LSTMCell(3, 4), [(2, 3), (2, 4), (2, 4)]),
        (nn.GRUCell(3, 4, bias=False), [(3,), (4,)]),
        (nn.RNNCell(3, 4), [(2, 3), (2, 4)]),
    ],
)
def test_recurrent_networks(module, shapes):
    x, *state = [normal(*it) for it in shapes]
    assert_module_like_eager(module, x, *([tuple(state)] if len(state) == 2 else state))


def test_one_trace_serves_other_batches_and_lengths():
    lstm, gru = nn.LSTM(3, 4, 2, batch_first=True), nn.GRU(4, 2, bidirectional=True)
    attention = nn.MultiheadAttention(4, 2)

    def model(x):
        y, state = gru(lstm(x)[0])
        return attention(y, y, y, need_weights=False)[0], state

    assert_one_trace_serves(model, (2, 5, 3), (30, 2, 3), (3, 70, 3))


def test_recurrent_networks_keep_their_errors():
    lstm, x, h = nn.LSTM(3, 4), torch.randn(5, 2, 3), torch.zeros(1, 2, 4)

    def bare(x, h):
        return torch.lstm(x, (h, h), [*lstm.parameters()], True, 1, 0.0, False, False, False)

    for args, message in [
        ((x[:0], h), "larger than 0"),
        ((x[..., :2], h), "weight_ih"),
        ((x, h[:, :1]), "hidden"),
        ((x, h.double()), "scalar type"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            run_lowered(bare, args)


def test_a_packed_sequence_is_refused_with_the_way_out():
    def packed(x, lengths):
        return nn.utils.rnn.pack_padded_sequence(x, lengths).data

    with pytest.raises(GraphError, match=r"test_sequence_rules.py.*Pass the padded batch"):
        run_lowered(packed, (torch.randn(3, 2, 4), torch.tensor([3, 1])))
