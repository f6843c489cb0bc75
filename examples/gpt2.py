"""GPT-2, read from the files that Hugging Face publishes, and sampling from it with a KV cache."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

import graph
from graph import Builder, Parameter, Value, ops

FILES = ("config.json", "model.safetensors", "tokenizer.json")
USUAL = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "tie_word_embeddings": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


def find_model(name: str) -> Path:
    """A folder, or else the name of a model on the hub."""
    if (folder := Path(name)).is_dir():
        if missing := [file for file in FILES if not (folder / file).is_file()]:
            sys.exit(f"{folder} lacks {', '.join(missing)}")
        return folder
    from huggingface_hub import hf_hub_download

    try:
        paths = [Path(hf_hub_download(name, file)) for file in FILES]
    except (OSError, ValueError) as error:
        sys.exit(f"{name} is not a folder, and could not be fetched from the hub: {error}")
    return paths[0].parent


class GPT2:
    def __init__(self, folder: Path, dtype: str = "float32") -> None:
        self.config = config = json.loads((folder / "config.json").read_text("utf-8"))
        for key, usual in USUAL.items():
            if config.get(key, usual) != usual:
                sys.exit(f"{folder} is not a plain GPT-2: its {key} is {config[key]}, not {usual}")
        self.layers, self.width, self.dtype = config["n_layer"], config["n_embd"], dtype
        try:
            with safe_open(path := folder / "model.safetensors", "np") as file:
                shapes = {key: file.get_slice(key).get_shape() for key in list(file.keys())}
        except SafetensorError as error:
            sys.exit(f"{path} is truncated or damaged: {error}")
        # The head is the token table again, and "attn.bias" is only a stored causal mask.
        unused = ("lm_head.weight", ".attn.bias", ".attn.masked_bias")
        self.weights = {
            key.removeprefix("transformer."): Parameter(np.zeros(shape, dtype), key)
            for key, shape in shapes.items()
            if not key.endswith(unused) and not key.startswith("pinarena/")
        }
        everything = Builder().build(*self.weights.values())
        graph.load(path, everything, strict=False)

    def freeze(self, layers: int) -> None:
        """Stops training the lowest blocks."""
        for key, parameter in self.weights.items():
            if key.startswith("h.") and int(key.split(".")[1]) < layers:
                parameter.requires_grad = False

    def hidden(
        self, ids: Value, places: Value, past: Value | None = None, mask: Value | None = None
    ) -> tuple[Value, list[Value]]:
        """The last hidden state, and each block's new keys and values (batch, time, 2 * width).
        `past` is the KV cache of earlier tokens, and `mask` says which keys may be seen."""
        config, width, fresh = self.config, self.width, []
        x = ops.embedding(ids, self.weights["wte.weight"])
        x = ops.dropout(x + ops.embedding(places, self.weights["wpe.weight"]), config["embd_pdrop"])
        for i in range(self.layers):
            qkv = self._affine(f"h.{i}.attn.c_attn", self._norm(f"h.{i}.ln_1", x))
            q, k, v = qkv[..., :width], qkv[..., width : 2 * width], qkv[..., 2 * width :]
            fresh.append(qkv[..., width:])
            if past is not None:
                seen = ops.concatenate([past[i], fresh[i]], axis=1)
                k, v = seen[..., :width], seen[..., width:]
            mixed = ops.attention(q, k, v, config["n_head"], True, mask, config["attn_pdrop"])
            x = x + ops.dropout(self._affine(f"h.{i}.attn.c_proj", mixed), config["resid_pdrop"])
            wide = ops.gelu(self._affine(f"h.{i}.mlp.c_fc", self._norm(f"h.{i}.ln_2", x)), "tanh")
            x = x + ops.dropout(self._affine(f"h.{i}.mlp.c_proj", wide), config["resid_pdrop"])
        return self._norm("ln_f", x), fresh

    def head(self, hidden: Value) -> Value:
        return ops.linear(hidden, self.weights["wte.weight"])

    def __call__(self, ids: Value) -> Value:
        """ids (batch, time) -> logits (batch, time, vocabulary)"""
        return self.head(self.hidden(ids, ops.arange(ids.shape[1]))[0])

    def _affine(self, name: str, x: Value) -> Value:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]  # (in, out)

    def _norm(self, name: str, x: Value) -> Value:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return ops.layer_norm(x, weight, bias, self.config["layer_norm_epsilon"])


class Sampler:
    """The cache has a fixed length and a mask hides its unused slots, so that all tokens after the
    prompt share one plan. A masked key does not change any bit of the result."""

    def __init__(self, model: GPT2) -> None:
        b = Builder()
        ids, start, past = b.input("ids"), b.input("start"), b.input("past")
        slots, new = past.shape[2], ids.shape[1]
        keys = ops.arange(slots + new)
        hidden, fresh = model.hidden(
            ids, start + ops.arange(new), past, (keys < start) | (keys >= slots)
        )
        g = b.build(ops.log_softmax(model.head(hidden[:, -1])), ops.stack(fresh))
        g.training = False
        self.model, self.step = model, g.compile()

    def sample(
        self, prompt: list[int], count: int, rng: np.random.Generator, temperature: float = 0.8
    ) -> Iterator[tuple[int, np.float32]]:
        """Each new token, with the model's log-probability of it."""
        model = self.model
        past = np.zeros((model.layers, 1, len(prompt) + count, 2 * model.width), model.dtype)
        ids, start = prompt, 0
        for _ in range(count):
            (log_probs,), fresh = self.step(ids=[ids], start=start, past=past)
            past[:, :, start : start + len(ids)] = fresh
            token = int(np.argmax(log_probs / temperature + rng.gumbel(size=log_probs.shape)))
            yield token, log_probs[token]
            ids, start = [token], start + len(ids)
