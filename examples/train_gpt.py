"""Trains a small character-level GPT on your text, or on the English in Python's own help."""

from __future__ import annotations

import argparse
import math
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from gpt import GPT, Config
from text_files import parse_with_encoding, read_text
from tqdm import trange

import graph
from arena import format_size
from graph import Builder, Graph, Step, ops, optim

BATCH, CONTEXT, PEAK_LR = 16, 64, 5e-3
UNCOMPILED_STEPS = 10


def windows(ids: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Runs of characters, and the character after each of them."""
    places = starts[:, None] + np.arange(CONTEXT)
    return ids[places], ids[places + 1]


def held_out_loss(evaluate: Step, ids: np.ndarray) -> float:
    starts = np.linspace(0, len(ids) - CONTEXT - 1, 8 * BATCH).astype(int)
    losses = [evaluate(*windows(ids, batch)) for batch in starts.reshape(-1, BATCH)]
    return float(np.mean(losses, dtype=float))


def train(g: Graph, ids: np.ndarray, steps: int, uncompiled: int, rng: np.random.Generator) -> None:
    opt = optim.AdamW(
        g.parameters(), betas=(0.9, 0.99), max_grad_norm=1.0, no_decay=lambda p: len(p.shape) < 2
    )
    step = g.compile(opt)
    for i in (bar := trange(steps, desc="training", unit="step")):
        opt.lr = PEAK_LR * min((i + 1) / 50, 0.55 + 0.45 * math.cos(math.pi * i / steps))
        x, y = windows(ids, rng.integers(0, len(ids) - CONTEXT, BATCH))
        if i < uncompiled:  # with saved tensors as pins; the compiled step gives the same bits
            loss = g.forward(x, y)
            g.backward()
            opt.step()
            opt.zero_grad()
        else:
            loss = step(x, y)
        bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)


def sample(predict: Step, prompt: np.ndarray, count: int, rng: np.random.Generator) -> list[int]:
    ids = list(prompt)
    for _ in range(count):
        logits = predict(np.array([ids[-CONTEXT:]]))[0]
        ids.append(np.argmax(logits / 0.7 + rng.gumbel(size=logits.shape)))
    return ids[len(prompt) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--engine", choices=("native", "cuda", "wgpu"), default="native")
    parser.add_argument("--uncompiled", action="store_true", help="use forward/backward throughout")
    args = parse_with_encoding(parser, "text_file")
    if args.steps < 1 or args.seed < 0:
        parser.error("--steps must be at least 1, and --seed at least 0")

    english = "\n".join(dict.fromkeys(topics.values()))
    text = read_text(args.text_file, args.encoding) if args.text_file else english
    if len(text) < (least := 10 * (CONTEXT + 1)):
        sys.exit(f"{args.text_file} is too short: it has {len(text)} characters, and needs {least}")
    codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
    alphabet, ids, counts = np.unique(codes, return_inverse=True, return_counts=True)
    training, held_out = np.split(ids, [len(ids) - len(ids) // 10])
    entropy = np.sum(counts / len(ids) * np.log(len(ids) / counts))

    b = Builder(engine=args.engine, seed=args.seed)
    x, y = b.input("x"), b.input("y")
    logits = GPT(Config(len(alphabet), CONTEXT), args.seed).to(args.dtype)(x)
    g = b.build(ops.cross_entropy(logits, y))
    evaluate, rng = g.compile(), np.random.default_rng(args.seed)
    weights = sum(p.data.size for p in g.parameters())
    print(f"{len(text):,} characters, {len(alphabet)} different; {weights:,} parameters")

    before, start = held_out_loss(evaluate, held_out), time.perf_counter()
    train(g, training, args.steps, args.steps if args.uncompiled else UNCOMPILED_STEPS, rng)
    rate = args.steps * BATCH * CONTEXT / (time.perf_counter() - start)
    after = held_out_loss(evaluate, held_out)
    written = sample(g.select(logits[:, -1]).compile(), held_out[:CONTEXT], 400, rng)

    stats, ran = g.arena.stats(), graph.provenance()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    print(
        "\n"
        + "".join(c if c.isprintable() or c == "\n" else " " for c in map(chr, alphabet[written]))
    )
    print(f"\nheld-out loss  {before:.3f} -> {after:.3f} nats (unigram entropy {entropy:.3f})")
    in_software = " in software, which says nothing of a GPU" if ran.get("software") else ""
    print(f"speed          {rate:,.0f} tokens/s{in_software}")
    print(
        f"arena          peak {format_size(stats.high_water)}; pinned "
        f"{format_size(stats.pinned_high_water)} at most, {format_size(stats.pinned_bytes)} now"
    )
    where = f"{ran['threads']} threads" if ran["threads"] else ran["device"]
    print(f"kernels        {ran['engine']} engine, {ran['isa']}, {where}")


if __name__ == "__main__":
    main()
