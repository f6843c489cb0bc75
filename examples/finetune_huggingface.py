"""Fine-tunes a Hugging Face model to sort paragraphs by the text that they come from.

It trains twice from the same start: in plain PyTorch, and then with `compile_step` in place of
`plain_step`. Nothing else differs. With no files, the texts are four parts of Python's manual.
"""

from __future__ import annotations

import argparse
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import torch
import transformers
from text_files import parse_with_encoding, read_text

from graph.torch import compile_step

TOPICS = "compound", "debugger", "formatstrings", "specialnames"


def plain_step(model: Any, optimizer: Any, max_grad_norm: float) -> Callable[..., Any]:
    def step(**batch: torch.Tensor) -> Any:
        optimizer.zero_grad()
        output = model(**batch)
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        return output

    return step


def finetune(model: Any, batches: list[Any], lr: float, make_step: Any) -> list[float]:
    """Returns the seconds of each step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    step, seconds = make_step(model.train(), optimizer, max_grad_norm=1.0), []
    for i, batch in enumerate(batches, 1):
        start = time.perf_counter()
        loss = step(**batch).loss.item()
        scheduler.step()
        seconds.append(time.perf_counter() - start)
        if i % 20 == 0:
            print(f"  step {i}: loss {loss:.3f}", flush=True)
    return seconds


@torch.no_grad()
def accuracy(model: Any, batches: list[Any]) -> float:
    right = [model.eval()(**batch).logits.argmax(-1) == batch["labels"] for batch in batches]
    return torch.cat(right).float().mean().item()


def labelled_paragraphs(texts: list[str]) -> tuple[list[Any], list[Any]]:
    """Those to train on, and a fifth that is held out."""
    labels = {
        " ".join(words): label
        for label, text in enumerate(texts)
        for paragraph in text.split("\n\n")
        if len(words := paragraph.split()) >= 5
    }
    if len(set(labels.values())) < max(len(texts), 2) or len(labels) < 5:
        sys.exit("give two or more different texts, with blank lines between their paragraphs")
    rows = random.Random(0).sample(list(labels.items()), len(labels))
    return rows[len(rows) // 5 :], rows[: len(rows) // 5]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text_files", nargs="*", type=Path, help="one for each class")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    add("--steps", type=int, default=100)
    add("--batch", type=int, default=8)
    add("--length", type=int, default=48, help="the most tokens of a paragraph that it reads")
    add("--lr", type=float, default=2e-4)
    args = parse_with_encoding(parser, "text_files")
    if min(args.steps, args.batch, args.length) < 1:
        parser.error("--steps, --batch and --length start from 1")
    return args


def main() -> None:
    args = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    texts = [read_text(path, args.encoding) for path in args.text_files]
    texts = texts or [topics[name] for name in TOPICS]
    training, held_out = labelled_paragraphs(texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def batch_of(rows: list[Any]) -> dict[str, torch.Tensor]:
        paragraphs, labels = map(list, zip(*rows))
        tokens = tokenizer(
            paragraphs, padding=True, truncation=True, max_length=args.length, return_tensors="pt"
        )
        return {**tokens, "labels": torch.tensor(labels)}

    (_, count), *_ = Counter(label for _, label in held_out).most_common()
    print(f"always guessing the commonest text would score {count / len(held_out):.0%}")
    rng = random.Random(1)
    batches = [batch_of(rng.choices(training, k=args.batch)) for _ in range(args.steps)]
    tests = [batch_of(held_out[i : i + args.batch]) for i in range(0, len(held_out), args.batch)]
    for name, make_step in {"PyTorch": plain_step, "pinarena": compile_step}.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            args.model, num_labels=len(texts), pad_token_id=tokenizer.pad_token_id, dtype="float32"
        )
        seconds = finetune(model, batches, args.lr, make_step)
        print(
            f"{name}: {sum(seconds):.1f} s, of which {seconds[0]:.1f} s in the first step; "
            f"{1e3 * median(seconds):.0f} ms a step; "
            f"held-out accuracy {accuracy(model, tests):.0%}"
        )


if __name__ == "__main__":
    main()
