"""Continues a prompt with a published GPT-2, from a key-value cache that is written in place."""

from __future__ import annotations

import argparse
import sys
import time

from gpt2 import GPT2, Sampler, find_model
from tokenizers import Tokenizer

from graph import GraphError


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("prompt", nargs="?", default="The best way to learn a language is", help="how it begins")
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--tokens", type=int, default=100, help="how many to add")
    add("--temperature", type=float, default=0.8, help="0 always takes the likeliest token")
    add("--top-k", type=int, default=40, help="draw among this many of the likeliest; 0 is all")
    add("--seed", type=int, default=0, help="the same seed gives the same text")
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="of weights and cache")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")

    folder = find_model(args.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    sampler = Sampler(GPT2(folder, args.dtype), args.temperature, args.top_k or None, args.seed)
    prompt, start = tokenizer.encode(args.prompt).ids, time.perf_counter()
    tokens = [token for token, _ in sampler.sample(prompt, args.tokens)]
    rate = len(tokens) / (time.perf_counter() - start)
    print(tokenizer.decode(prompt + tokens))
    print(f"{rate:.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except (GraphError, OSError) as error:
        sys.exit(str(error))
