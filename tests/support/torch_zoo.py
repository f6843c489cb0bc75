"""Tiny models from their own libraries, unchanged. Each entry makes a model, its loss function,
and a function from a batch size and a length to that function's arguments."""

from functools import partial

import gymnasium
import peft
import torch
import transformers
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.nn import functional as F

VOCABULARY = 50
WIDTHS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
HEADS = {**WIDTHS, "num_attention_heads": 2}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def padded_text(batch, length, left=False):
    lengths = torch.randint(2, length + 1, (batch, 1))
    lengths[0] = length
    mask = (torch.arange(length) < lengths).long()
    mask = mask.flip(1) if left else mask
    ids = torch.randint(3, VOCABULARY, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def classified_text(batch, length):
    return padded_text(batch, length) | {"labels": torch.randint(2, (batch,))}


def translations(batch, length):
    return padded_text(batch, length) | {"labels": padded_text(batch, length - 2)["labels"]}


def images(batch, side):
    return {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.randint(2, (batch,))}


def fixed_images(batch, length):
    return images(batch, 16)


def without_dropout(config):
    for name, option in vars(config).items():
        if ("drop" in name) and isinstance(option, float):
            setattr(config, name, 0.0)
    return config


def hugging_face(name, batches, attention=None, **options):
    def make():
        kind = getattr(transformers, name)
        config = without_dropout(kind.config_class(**options))
        model = kind._from_config(config, attn_implementation=attention)
        return model, lambda model, **batch: model(**batch).loss, batches

    return make


def mlp():
    model = nn.Sequential(
        nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3)
    )

    def batches(batch, length):
        return {"x": torch.randn(batch, 8), "y": torch.randint(3, (batch,))}

    return model, lambda model, x, y: F.cross_entropy(model(x), y, label_smoothing=0.1), batches


class Tagger(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16, padding_idx=0)
        self.body, self.head = body, nn.Linear(16, VOCABULARY)

    def forward(self, ids, mask):
        x = self.embedding(ids)
        if isinstance(self.body, nn.LSTM):
            return self.head(self.body(x)[0])
        causal = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
        return self.head(self.body(x, causal, src_key_padding_mask=mask == 0, is_causal=True))


def tagger(body):
    def loss(model, input_ids, attention_mask, labels):
        return F.cross_entropy(model(input_ids, attention_mask).transpose(1, 2), labels)

    return lambda: (Tagger(body()), loss, padded_text)


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def ppo(actions):
    def loss(policy, observations, taken, old_log_prob, advantages, returns, clip):
        values, log_prob, entropy = policy.evaluate_actions(observations, taken)
        if len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratio = torch.exp(log_prob - old_log_prob)
        gain = torch.min(advantages * ratio, advantages * ratio.clamp(1 - clip, 1 + clip))
        return -gain.mean() + 0.5 * F.mse_loss(returns, values.flatten()) - 0.01 * entropy.mean()

    def batches(batch, length):
        discrete = isinstance(actions, gymnasium.spaces.Discrete)
        return {
            "observations": torch.randn(batch, 4),
            "taken": torch.randint(3, (batch,)) if discrete else torch.randn(batch, 2),
            "old_log_prob": -1 - torch.rand(batch),
            "advantages": torch.randn(batch),
            "returns": torch.randn(batch),
            "clip": 1 / length,
        }

    observations = gymnasium.spaces.Box(-5, 5, (4,))
    return lambda: (ActorCriticPolicy(observations, actions, lambda _: 1e-3), loss, batches)


def lora():
    model, loss, batches = llama()
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config), loss, batches


llama = hugging_face("LlamaForCausalLM", padded_text, num_key_value_heads=1, **HEADS, **TOKENS)
gpt2 = partial(
    hugging_face, "GPT2LMHeadModel", padded_text, n_embd=16, n_layer=2, n_head=2, **TOKENS
)
t5 = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 2, "num_heads": 2}
resnet = {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1], "layer_type": "basic"}

ZOO = {
    "mlp": mlp,
    "lstm": tagger(lambda: nn.LSTM(16, 8, 2, batch_first=True, bidirectional=True)),
    "transformer encoder": tagger(encoder),
    "ppo": ppo(gymnasium.spaces.Discrete(3)),
    "ppo with continuous actions": ppo(gymnasium.spaces.Box(-1, 1, (2,))),
    "bert": hugging_face("BertForSequenceClassification", classified_text, **HEADS, **TOKENS),
    "gpt2": gpt2(),
    "llama": llama,
    "lora": lora,
    "t5": hugging_face(
        "T5ForConditionalGeneration", translations, decoder_start_token_id=0, **t5, **TOKENS
    ),
    "vit": hugging_face(
        "ViTForImageClassification", fixed_images, image_size=16, patch_size=4, **HEADS
    ),
    "resnet": hugging_face(
        "ResNetForImageClassification", lambda batch, length: images(batch, 24 + length), **resnet
    ),
}


def language_model(name, attention=None, **options):
    return hugging_face(name, padded_text, attention, **HEADS, **TOKENS, **options)


def recogniser(name, **options):
    return hugging_face(f"{name}ForImageClassification", fixed_images, **options)


bart = {"d_model": 16, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
bart |= {f"{side}coder_{n}": 2 for side in ("en", "de") for n in ("layers", "attention_heads")}
stages = {"depths": [1, 1], "image_size": 16, "patch_size": 2}

OTHERS = {
    "gpt2 with attention written out": gpt2("eager"),
    "deberta": language_model("DebertaV2ForMaskedLM", relative_attention=True),
    "albert": language_model("AlbertForMaskedLM", embedding_size=8),
    "bloom": hugging_face("BloomForCausalLM", padded_text, hidden_size=16, n_head=2, **TOKENS),
    "gpt-neox": language_model("GPTNeoXForCausalLM", "eager"),
    "gemma 2": language_model("Gemma2ForCausalLM", "eager", num_key_value_heads=1, head_dim=8),
    "mistral": language_model("MistralForCausalLM", num_key_value_heads=1, sliding_window=4),
    "bart": hugging_face("BartForConditionalGeneration", translations, **bart, **TOKENS),
    "convnext": recogniser("ConvNext", hidden_sizes=[8, 16], num_stages=2, **stages),
    "swin": recogniser("Swin", embed_dim=8, num_heads=[1, 2], window_size=2, **stages),
}
