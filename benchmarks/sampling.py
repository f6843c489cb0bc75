"""Greedy sampling from distilgpt2 at batch 1, beside `transformers` with its cache.

Each side continues the same prompt in float32, with the same number of threads, and must give the
same tokens. A run's time includes the pass over the prompt. The sides take turns, after one run
each that is not timed, and the table gives the median run.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from steps.report import duration, verdict
from tables import print_table
from transformers import DynamicCache, GPT2LMHeadModel, StaticCache

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gpt2 import GPT2, Sampler, find_model

from graph import GraphError, get_num_threads

TARGET = 1.3
PAUSE = 0.1  # seconds between runs, so that one side's threads stop spinning before the next
Run = Callable[[list[int], int], Iterable[int]]  # (prompt, count) -> the new tokens


def pinarena(folder: Path) -> Run:
    sampler = Sampler(GPT2(folder), temperature=0)
    return lambda prompt, count: [token for token, _ in sampler.sample(prompt, count)]


def generate(model: GPT2LMHeadModel) -> Run:
    model.generation_config.eos_token_id = None  # so that every run has all of its tokens

    @torch.inference_mode()
    def run(prompt: list[int], count: int) -> list[int]:
        ids = torch.tensor([prompt])
        ids = model.generate(ids, max_new_tokens=count, do_sample=False, pad_token_id=0)
        return ids[0, len(prompt) :].tolist()

    return run


def loop(model: GPT2LMHeadModel, step: Callable, static: StaticCache | None = None) -> Run:
    """`step` is the model for the tokens after the prompt."""

    @torch.inference_mode()
    def run(prompt: list[int], count: int) -> Iterator[int]:
        ids, cache = torch.tensor([prompt]), static
        if cache is None:
            cache = DynamicCache(config=model.config)
        else:
            cache.reset()
        for at in range(count):
            ids = (step if at else model)(ids, cache, logits_to_keep=1).logits.argmax(-1)
            yield ids.item()

    return run


def compiled_loop(model: GPT2LMHeadModel, length: int) -> Run:
    return loop(model, torch.compile(model), StaticCache(model.config, max_cache_len=length))


def load(folder: Path, dtype: str = "float32") -> GPT2LMHeadModel:
    torch.set_num_threads(get_num_threads())
    model = GPT2LMHeadModel.from_pretrained(folder, attn_implementation="sdpa", dtype=dtype)
    for p in model.parameters():
        p.data = copied(p.data)
    return model.eval()


def copied(t: torch.Tensor) -> torch.Tensor:
    """Off any mapped file, and in memory of the kind that ours have."""
    return torch.from_numpy(t.contiguous().view(torch.uint8).numpy().copy()).view(t.dtype)


def peers(folder: Path, args: argparse.Namespace) -> dict[str, Run]:
    model = load(folder)
    runs = {"transformers, generate": generate(model), "transformers, a loop": loop(model, model)}
    if args.compile:
        runs["transformers, torch.compile"] = compiled_loop(model, args.prompt + args.tokens)
    return runs


def race(runs: dict[str, Run], prompt: list[int], args: argparse.Namespace) -> dict[str, float]:
    """The median seconds of each."""
    expected = [*runs["pinarena"](prompt, args.tokens)]
    for name, run in runs.items():
        if [*run(prompt, args.tokens)] != expected:
            sys.exit(f"{name} gave other tokens than pinarena")
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for name in [*runs] * args.rounds:
        time.sleep(PAUSE)
        start = time.perf_counter()
        list(runs[name](prompt, args.tokens))
        seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    for name, default in {"prompt": 16, "tokens": 128, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--compile", action="store_true", help="also torch.compile, static cache")
    args = parser.parse_args()
    if min(args.prompt, args.tokens, args.rounds) < 1:
        parser.error("every count must be at least 1")

    folder = find_model(args.model)
    runs = {"pinarena": pinarena(folder), **peers(folder, args)}
    seconds = race(runs, np.random.default_rng(0).integers(0, 256, args.prompt).tolist(), args)
    rows = [
        [name, f"{args.tokens / s:.1f}", duration(s / args.tokens)] for name, s in seconds.items()
    ]
    title = f"{args.tokens} tokens from {args.model}, after a prompt of {args.prompt}"
    print_table(title, ["", "tokens a second", "a token"], rows)
    ours = seconds.pop("pinarena")
    speed = ["speed", *verdict(min(seconds.values()) / ours, TARGET, "x")]
    print_table("pinarena over the best of the others", ["", "measured", "target"], [speed])


if __name__ == "__main__":
    try:
        main()
    except GraphError as error:
        sys.exit(str(error))
