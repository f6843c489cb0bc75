"""Fine-tunes a published GPT-2 on your text, inside a byte budget. Run it again to resume."""

from __future__ import annotations

import argparse
import math
import sys
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from gpt2 import GPT2, Sampler, find_model
from text_files import parse_with_encoding, read_text
from tokenizers import Tokenizer
from tqdm import trange

import graph
from arena import format_size, parse_size
from graph import Builder, GraphError, ops, optim


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text_file", nargs="?", type=Path, help="without one, the English in Python's own help")
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--checkpoint", type=Path, default="finetuned.safetensors", help="saved to, resumed from")
    add("--steps", type=int, default=50, help="updates in the whole run")
    add("--stop-after", type=int, help="save and stop at this update")
    add("--save-every", type=int, default=25, help="updates between saves")
    add("--batch", type=int, default=2, help="rows in a call")
    add("--context", type=int, default=128, help="tokens in a row")
    add("--accumulate", type=int, default=2, help="calls in an update")
    add("--lr", type=float, default=1e-4, help="the peak learning rate")
    add("--warmup", type=int, default=5, help="updates to reach it")
    add("--freeze", type=int, default=2, help="how many of the lowest blocks stay as they are")
    add("--adapters", type=int, metavar="RANK", help="train and save only adapters of this rank")
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="of the weights")
    add("--budget", type=parse_size, default="320MiB", help="for activations and gradients")
    add("--prompt", default="The", help="how the sample begins")
    add("--tokens", type=int, default=60, help="the sample's length")
    args = parse_with_encoding(parser, "text_file")
    for name, value in vars(args).items():
        if isinstance(value, int) and value < (least := 0 if name == "freeze" else 1):
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    if not args.checkpoint.parent.is_dir():
        parser.error(f"there is no folder {args.checkpoint.parent} to save in")
    return args


def train(model: GPT2, ids: np.ndarray, args: argparse.Namespace) -> None:
    if args.adapters:
        model.adapt(args.adapters)
    model.freeze(args.freeze)
    b = Builder()
    g = b.build(ops.cross_entropy(model(b.input("x")), b.input("y")))
    opt = optim.AdamW(g.parameters(), max_grad_norm=1.0, no_decay=lambda p: len(p.shape) < 2)
    step = g.compile(opt, accumulate=args.accumulate, memory_budget=args.budget)
    done, text = 0, zlib.crc32(ids.data)
    if args.checkpoint.exists():
        saved = graph.load(args.checkpoint, g, opt)
        if saved.get("text") != text:
            sys.exit(f"{args.checkpoint} was trained on another text: name a new --checkpoint")
        done = saved["updates"]
        print(f"resumed from {args.checkpoint}, after {done} updates")

    stop = min(args.steps, args.stop_after or args.steps)
    for i in (bar := trange(done, stop, initial=done, total=stop, unit="update")):
        decay = 0.55 + 0.45 * math.cos(math.pi * i / args.steps)
        opt.lr = args.lr * min((i + 1) / args.warmup, decay)
        rng = np.random.default_rng(i)  # so that a resumed run sees the same rows
        starts = rng.integers(0, len(ids) - args.context, (args.accumulate, args.batch, 1))
        loss = np.mean([step(ids[at], ids[at + 1]) for at in starts + np.arange(args.context)])
        bar.set_postfix_str(f"loss {loss:.3f}, peak {format_size(step.plan.peak_bytes)}")
        if (i + 1) % args.save_every == 0 or i + 1 == stop:
            progress = {"updates": i + 1, "text": text}
            graph.save(args.checkpoint, g, opt, progress, trainable_only=bool(args.adapters))


def main() -> None:
    args = arguments()
    english = "\n".join(topics.values())
    text = read_text(args.text_file, args.encoding) if args.text_file else english
    folder = find_model(args.model)
    tokenizer, model = Tokenizer.from_file(str(folder / "tokenizer.json")), GPT2(folder, args.dtype)
    ids, prompt = np.array(tokenizer.encode(text).ids), tokenizer.encode(args.prompt).ids
    if len(ids) <= args.context:
        sys.exit(f"the text is too short: it has {len(ids)} tokens, and needs {args.context + 1}")
    if not prompt:
        sys.exit("the prompt is empty")
    if max(args.context, len(prompt) + args.tokens) > (limit := model.context):
        sys.exit(f"this model takes at most {limit} tokens: shorten the context or the sample")
    train(model, ids, args)
    drawn = Sampler(model).sample(prompt, args.tokens)
    print(tokenizer.decode(prompt + [token for token, _ in drawn]))


if __name__ == "__main__":
    try:
        main()
    except (GraphError, OSError) as error:
        sys.exit(str(error))
