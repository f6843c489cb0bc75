"""A Hugging Face fine-tuning loop that leaks, and two ways to find the leak.

    python -m arena --trace examples/huggingface_leak.py    # with no change to the loop
    python examples/huggingface_leak.py --track

The loop keeps its losses in lists. That is cheap for the training losses, since backward has
released what their graphs saved. But no backward follows a validation loss, so each one keeps all
its activations. `--fixed` keeps numbers in their place.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from arena import Arena

MODEL, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 8
TOPICS = "debugger", "formatstrings"


def make_batches(count: int) -> list[Any]:
    """Paragraphs from two parts of Python's manual, labelled with their part."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    pairs = [(text, n) for n, name in enumerate(TOPICS) for text in topics[name].split("\n\n")]
    batches = []
    for picks in torch.randint(len(pairs), (count, BATCH)).tolist():
        texts, labels = zip(*(pairs[it] for it in picks))
        tokens = tokenizer([*texts], padding="max_length", truncation=True, max_length=32)
        batches.append({k: torch.tensor(v) for k, v in {**tokens, "labels": labels}.items()})
    return batches


def finetune(model: Any, batches: list[Any], held_out: Any, fixed: bool) -> dict[str, list[Any]]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    losses: dict[str, list[Any]] = {"training": [], "validation": []}
    for batch in batches:
        loss = model.train()(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses["training"].append(loss)

        loss = model.eval()(**held_out).loss
        losses["validation"].append(loss.item() if fixed else loss)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--track", action="store_true", help="run the loop under Arena.track")
    parser.add_argument("--fixed", action="store_true", help="run it without the leak")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    held_out, *batches = make_batches(args.steps + 1)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)

    if args.track:
        with Arena().track(model) as arena:
            losses = finetune(model, batches, held_out, args.fixed)
        print(arena.report().peak, end="\n\n")
        try:
            arena.assert_unpinned()
            print("No graph is still alive.")
        except AssertionError as leak:
            print(leak)
    else:
        losses = finetune(model, batches, held_out, args.fixed)
    first, last = (torch.as_tensor(losses["validation"][at]).item() for at in (0, -1))
    print(f"The validation loss went from {first:.3f} to {last:.3f}.")


if __name__ == "__main__":
    main()
