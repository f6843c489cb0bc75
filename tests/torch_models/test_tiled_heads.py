"""The heads of language models, as they are written, run in tiles with no change of bits."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from graph.compile.passes import heads
from graph.torch import compile_step
from graph.torch.step import specialised

BATCH, TIME, WIDTH, CLASSES = 3, 13, 4, 2050
SIZES = {"vocab_size": CLASSES, "num_hidden_layers": 1, "num_attention_heads": 1}


def gpt2():
    config = transformers.GPT2Config(n_embd=WIDTH, n_positions=TIME, **SIZES)
    model = transformers.GPT2LMHeadModel(config)
    return model, lambda ids, labels: model(ids, labels=labels)


def llama():
    config = transformers.LlamaConfig(hidden_size=WIDTH, intermediate_size=8, **SIZES)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    return model, lambda ids, labels: model(ids, labels=labels).loss


def by_hand(loss):
    model = nn.Sequential(nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES))
    return model, lambda ids, labels: loss(model(ids), labels)


def flat(logits, labels):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.reshape(-1))


def shifted(logits, labels):
    return flat(logits.float()[..., :-1, :].contiguous(), labels[..., 1:].contiguous())


def transposed(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels, label_smoothing=0.1)


MODELS = {"gpt2 with its logits": gpt2, "llama in bfloat16": llama}
MODELS |= {it.__name__: lambda it=it: by_hand(it) for it in (flat, shifted, transposed)}


def trained(make):
    torch.manual_seed(0)
    model, call = make()
    ids, labels = torch.randint(CLASSES, (2, BATCH, TIME))
    labels[0, -4:] = -100
    step = compile_step(call, torch.optim.SGD(model.parameters(), lr=1.0))
    results = [step(ids, labels) for _ in range(2)]
    if not isinstance(results[0], torch.Tensor):
        results = [t for it in results for t in (it.loss, it.logits)]
    sizes = [it.nbytes for it in step.plan.allocations if "scratch" not in it.label]
    return [*results, *model.parameters()], max(sizes)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_plan_has_no_room_for_the_logits(name, monkeypatch):
    monkeypatch.setattr(specialised, "_LARGE_BYTES", 100_000)
    expected, whole = trained(MODELS[name])
    monkeypatch.setattr(heads, "TILINGS", (heads.Tiling(0, 0, 5, WIDTH, 100),))
    actual, tile = trained(MODELS[name])
    assert tile < whole / 3
    assert all(torch.equal(*pair) for pair in zip(actual, expected, strict=True))
