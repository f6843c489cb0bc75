"""GPT-2, read from the files that Hugging Face publishes, and sampling from it with a KV cache."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

import graph
from graph import Builder, GraphError, Parameter, Value, nn, ops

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


class Cache:
    """Each block's keys and values for the tokens so far, side by side in rows of a fixed number.
    A pass writes its own rows in place, and a mask hides those that are not in use yet."""

    def __init__(self, model: GPT2, ids: Value) -> None:
        shape = 1, model.context, 2 * model.config["n_embd"]
        self.length = nn.Buffer(0)
        empty = np.zeros(shape, model.wte.weight.dtype)
        self.rows = {block.attn: nn.Buffer(empty) for block in model.h}
        self.places = self.length + ops.arange(ids.shape[1])
        self.visible = ops.arange(model.context) <= self.places[:, None]
        self.updates = {self.length: self.length + ids.shape[1]}

    def append(self, layer: Attention, fresh: Value) -> Value:
        """All of the layer's rows, with the fresh ones among them."""
        rows = self.rows[layer]
        self.updates[rows] = ops.update_slice(rows, fresh, self.length, axis=1)
        return self.updates[rows]


class Adapter(nn.Module):
    """A low-rank change to a frozen layer (LoRA). It starts as no change at all."""

    def __init__(self, weight: Parameter, rank: int, rng: np.random.Generator) -> None:
        super().__init__()
        inputs, outputs = weight.shape
        self.down = nn.Linear(inputs, rank, bias=False, dtype=weight.dtype, rng=rng)
        self.up = Parameter(np.zeros((outputs, rank), weight.dtype))

    def forward(self, x: Value) -> Value:
        return ops.linear(self.down(x), self.up)


class Affine(nn.Module):
    """A linear layer whose weight is (inputs, outputs), as GPT-2's files have it."""

    def __init__(self, inputs: int, outputs: int, dtype: str) -> None:
        super().__init__()
        self.weight = Parameter(np.zeros((inputs, outputs), dtype))
        self.bias = Parameter(np.zeros(outputs, dtype))
        self.adapter: Adapter | None = None

    def forward(self, x: Value) -> Value:
        y = x @ self.weight + self.bias
        return y if self.adapter is None else y + self.adapter(x)


class Attention(nn.Module):
    def __init__(self, config: dict[str, Any], dtype: str) -> None:
        super().__init__()
        self.width, self.heads, self.p = config["n_embd"], config["n_head"], config["attn_pdrop"]
        self.c_attn = Affine(self.width, 3 * self.width, dtype)
        self.c_proj = Affine(self.width, self.width, dtype)

    def forward(self, x: Value, cache: Cache | None) -> Value:
        qkv, width, mask = self.c_attn(x), self.width, None
        q, k, v = qkv[..., :width], qkv[..., width : 2 * width], qkv[..., 2 * width :]
        if cache:
            seen, mask = cache.append(self, qkv[..., width:]), cache.visible
            k, v = seen[..., :width], seen[..., width:]
        return self.c_proj(ops.attention(q, k, v, self.heads, cache is None, mask, self.p))


class Block(nn.Module):
    def __init__(self, config: dict[str, Any], dtype: str) -> None:
        super().__init__()
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        inner = config.get("n_inner") or 4 * width
        self.ln_1 = nn.LayerNorm(width, eps, dtype=dtype)
        self.attn = Attention(config, dtype)
        self.ln_2 = nn.LayerNorm(width, eps, dtype=dtype)
        self.mlp = nn.ModuleDict(
            {"c_fc": Affine(width, inner, dtype), "c_proj": Affine(inner, width, dtype)}
        )
        self.drop = nn.Dropout(config["resid_pdrop"])

    def forward(self, x: Value, cache: Cache | None) -> Value:
        x = x + self.drop(self.attn(self.ln_1(x), cache))
        return x + self.drop(self.mlp["c_proj"](ops.gelu(self.mlp["c_fc"](self.ln_2(x)), "tanh")))


class GPT2(nn.Module):
    """Its keys are those of `transformers.GPT2Model`. The head is the token table again."""

    def __init__(self, folder: Path, dtype: str = "float32") -> None:
        super().__init__()
        self.config = config = json.loads((folder / "config.json").read_text("utf-8"))
        for key, usual in USUAL.items():
            if config.get(key, usual) != usual:
                sys.exit(f"{folder} is not a plain GPT-2: its {key} is {config[key]}, not {usual}")
        self.context, width = config["n_positions"], config["n_embd"]
        self.wte = nn.Embedding(config["vocab_size"], width, dtype=dtype)
        self.wpe = nn.Embedding(self.context, width, dtype=dtype)
        self.drop = nn.Dropout(config["embd_pdrop"])
        self.h = nn.ModuleList([Block(config, dtype) for _ in range(config["n_layer"])])
        self.ln_f = nn.LayerNorm(width, config["layer_norm_epsilon"], dtype=dtype)
        self._load(folder / "model.safetensors")

    def _load(self, path: Path) -> None:
        """The parameters take the file's names, so that `transformers` can read what is saved."""
        try:
            with safe_open(path, "np") as file:
                names = {name.removeprefix("transformer."): name for name in list(file.keys())}
        except SafetensorError as error:
            sys.exit(f"{path} is truncated or damaged: {error}")
        for key, parameter in self.named_parameters():
            if key not in names:
                sys.exit(f"{path} lacks the weight {key}")
            parameter.name = names[key]
        graph.load(path, Builder().build(*self.parameters()), strict=False)

    def freeze(self, layers: int) -> None:
        """Stops training the lowest blocks."""
        self.h[:layers].requires_grad_(False)

    def adapt(self, rank: int) -> None:
        """Freezes all that it has, and gives each linear layer of each block an adapter."""
        self.requires_grad_(False)
        rng = np.random.default_rng(0)
        for layer in self.modules():
            if isinstance(layer, Affine):
                layer.adapter = Adapter(layer.weight, rank, rng)

    def hidden(self, ids: Value, cache: Cache | None = None) -> Value:
        places = cache.places if cache else ops.arange(ids.shape[1])
        x = self.drop(self.wte(ids) + self.wpe(places))
        for block in self.h:
            x = block(x, cache)
        return self.ln_f(x)

    def head(self, hidden: Value) -> Value:
        """GPT-2's logits reach -100, where bfloat16 has steps of 0.5. So they are float32,
        which a product is if either factor is. The table is still read where it lies."""
        table = self.wte.weight
        return ops.linear(
            hidden.astype("float32") if table.dtype.name == "bfloat16" else hidden, table
        )

    def forward(self, ids: Value) -> Value:
        """ids (batch, time) -> logits (batch, time, vocabulary)"""
        return self.head(self.hidden(ids))


def choose(logits: Value, temperature: float, top_k: int | None) -> Value:
    """A token for each row of logits. A temperature of 0 takes the likeliest."""
    if temperature == 0:
        return ops.argmax(logits, -1)
    if top_k is None:
        return ops.categorical(logits / temperature)
    best, tokens = ops.topk(logits, top_k)
    return ops.take_along_axis(tokens, ops.categorical(best / temperature)[:, None])[:, 0]


class Sampler:
    """The prompt takes one pass. The cache's length is a value and not a shape, so all later tokens
    share one plan. A masked key does not change any bit of the result."""

    def __init__(
        self, model: GPT2, temperature: float = 0.8, top_k: int | None = None, seed: int = 0
    ) -> None:
        if not temperature >= 0:
            raise GraphError(f"the temperature must be at least 0, not {temperature}")
        if top_k is not None and not 1 <= top_k <= (words := model.config["vocab_size"]):
            raise GraphError(f"top_k must be from 1 to {words}, not {top_k}")
        b = Builder(seed=seed)
        ids = b.input("ids")
        self.context, self.cache = model.context, Cache(model, ids)
        logits = model.head(model.hidden(ids, self.cache)[:, -1])
        token = choose(logits, temperature, top_k)
        log_prob = ops.take_along_axis(ops.log_softmax(logits), token[:, None])
        g = b.build(token[:, None], log_prob, updates=self.cache.updates)
        g.training = False
        self.step = g.compile()

    def sample(self, prompt: list[int], count: int) -> Iterator[tuple[int, np.floating]]:
        """Each new token, with the model's log-probability of it."""
        if not prompt:
            raise GraphError("the prompt is empty")
        if len(prompt) + count > self.context:
            raise GraphError(
                f"the context is full at {self.context} tokens, so it cannot hold a prompt of "
                f"{len(prompt)} and {count} more: shorten the prompt or the sample"
            )
        return self._continue(np.array([prompt]), count)

    def _continue(self, ids: np.ndarray, count: int) -> Iterator[tuple[int, np.floating]]:
        self.cache.length.data = 0
        for _ in range(count):
            ids, log_prob = self.step(ids)
            yield ids.item(), log_prob[0, 0]
