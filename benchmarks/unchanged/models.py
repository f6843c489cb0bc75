"""The models, as their own libraries make them, with their default dropout and outputs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.nn import functional
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
    ViTConfig,
    ViTForImageClassification,
)

LAYERS, WIDTH, HEADS, BATCH, LENGTH, VOCABULARY, CLASSES = 2, 64, 4, 8, 32, 1000, 10
_ENCODER = {
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "intermediate_size": 4 * WIDTH,
}
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}

Batch = dict[str, Any]


class Task(NamedTuple):
    model: Any
    forward: Callable[..., Any]
    """Takes a batch as keywords. It returns the loss, or an output that has a `loss`."""
    batch: Callable[[], Batch]


class Case(NamedTuple):
    make: Callable[[], Task]
    target: float
    """The speed-up for `compile_step` to reach over the better of eager PyTorch and Inductor."""
    small: bool = True
    drops_out: bool = False

    @property
    def lr(self) -> float:
        return 1e-3 if self.small else 5e-5


def _classes(rows: int) -> Any:
    return torch.randint(CLASSES, (rows,))


def _mlp() -> Task:
    hidden = [layer for _ in range(2) for layer in (nn.Linear(64, 64), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(64, CLASSES))
    return Task(
        model,
        lambda x, y: functional.cross_entropy(model(x), y),
        lambda: {"x": torch.randn(32, 64), "y": _classes(32)},
    )


def _ppo() -> Task:
    """The default policy on the spaces of CartPole, under PPO's clipped loss."""
    rows = 64
    policy = ActorCriticPolicy(spaces.Box(-5, 5, (4,)), spaces.Discrete(2), lambda _: 3e-4)

    def loss(states: Any, actions: Any, old_log_prob: Any, advantages: Any, returns: Any) -> Any:
        values, log_prob, entropy = policy.evaluate_actions(states, actions)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratio = torch.exp(log_prob - old_log_prob)
        gain = torch.min(advantages * ratio, advantages * ratio.clamp(0.8, 1.2)).mean()
        return 0.5 * functional.mse_loss(values.flatten(), returns) - gain - 0.01 * entropy.mean()

    def batch() -> Batch:
        return {
            "states": torch.randn(rows, 4),
            "actions": torch.randint(2, (rows,)),
            "old_log_prob": torch.empty(rows).uniform_(0.4, 0.6).log(),
            "advantages": torch.randn(rows),
            "returns": torch.randn(rows),
        }

    return Task(policy, loss, batch)


def _lstm() -> Task:
    lstm, head = nn.LSTM(WIDTH, WIDTH, LAYERS, batch_first=True), nn.Linear(WIDTH, CLASSES)
    return Task(
        nn.ModuleList([lstm, head]),
        lambda x, y: functional.cross_entropy(head(lstm(x)[0][:, -1]), y),
        lambda: {"x": torch.randn(BATCH, LENGTH, WIDTH), "y": _classes(BATCH)},
    )


def _on_text(model: Any, rows: int = BATCH, length: int = LENGTH) -> Task:
    """Up to a quarter of each row but the first is padding."""

    def batch() -> Batch:
        ids = torch.randint(3, model.config.vocab_size, (rows, length))
        lengths = torch.randint(3 * length // 4, length + 1, (rows, 1))
        lengths[0] = length
        real = torch.arange(length) < lengths
        labels = ids.where(real, -100) if model.can_generate() else _classes(rows)
        return {"input_ids": ids * real, "attention_mask": real.long(), "labels": labels}

    return Task(model, model, batch)


def _on_images(model: Any, height: int, width: int) -> Task:
    def batch() -> Batch:
        return {"pixel_values": torch.randn(BATCH, 3, height, width), "labels": _classes(BATCH)}

    return Task(model, model, batch)


def _bert() -> Task:
    config = BertConfig(**_ENCODER, **_TOKENS, num_labels=CLASSES)
    return _on_text(BertForSequenceClassification(config))


def _gpt2() -> Task:
    config = GPT2Config(n_embd=WIDTH, n_layer=LAYERS, n_head=HEADS, **_TOKENS)
    return _on_text(GPT2LMHeadModel(config))


def _llama() -> Task:
    config = LlamaConfig(**_ENCODER, **_TOKENS, num_key_value_heads=HEADS // 2)
    return _on_text(LlamaForCausalLM(config))


def _vit() -> Task:
    size = 16, 32  # 32 patches
    config = ViTConfig(**_ENCODER, image_size=size, patch_size=4, num_labels=CLASSES)
    return _on_images(ViTForImageClassification(config), *size)


def _resnet() -> Task:
    config = ResNetConfig(
        hidden_sizes=[WIDTH] * LAYERS, depths=[1] * LAYERS, layer_type="basic", num_labels=CLASSES
    )
    return _on_images(ResNetForImageClassification(config), 32, 32)


def _published(kind: Any, name: str, rows: int, length: int, **options: Any) -> Task:
    model = kind.from_pretrained(name, dtype=torch.float32, **options)
    for p in model.parameters():  # off the mapped file, so that a step's writes copy no pages
        p.data = p.data.clone()
    return _on_text(model, rows, length)


_MINILM = AutoModelForSequenceClassification, "sentence-transformers/all-MiniLM-L6-v2"
_SMOLLM2 = AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M"

CASES = {
    "mlp": Case(_mlp, 12),
    "ppo": Case(_ppo, 10),
    "bert": Case(_bert, 3, drops_out=True),
    "gpt2": Case(_gpt2, 3, drops_out=True),
    "vit": Case(_vit, 3),
    "lstm": Case(_lstm, 3),
    "llama": Case(_llama, 2.5),
    "resnet": Case(_resnet, 1.3),
    "minilm": Case(
        partial(_published, *_MINILM, 8, 64, num_labels=CLASSES), 1.3, small=False, drops_out=True
    ),
    "smollm2": Case(partial(_published, *_SMOLLM2, 4, 64), 1.3, small=False),
}
