"""The contenders, each a framework in a dtype, and their processes."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from steps.commits import ROOT
from steps.workers import Worker

sys.path.insert(0, str(ROOT / "examples"))

BASELINE, OURS = "pinarena float32", "pinarena bfloat16"


def sides(args: argparse.Namespace, compiles: bool = False) -> list[str]:
    """Such as "torch bfloat16". `torch.compile` takes part only where it `compiles`."""
    peers = [] if args.alone else ["torch", *["torch-compile"] * compiles]
    return [f"{name} {dtype}" for name in ("pinarena", *peers) for dtype in ("float32", "bfloat16")]


@contextmanager
def started(
    names: Sequence[str], trial: Callable[..., Any], workload: str, folder: Path | None = None
) -> Iterator[dict[str, Worker]]:
    """A stopped process for each side, which holds `trial(workload, side, folder)`."""
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(closing(Worker(workload, name, folder, trial)))
            for name in names
        }
        for worker in workers.values():
            worker.wait()
        yield workers


@contextmanager
def gpt2_files(model: str | None) -> Iterator[Path]:
    """The folder of a GPT-2. By default it has random weights in the shapes of the 124M model."""
    if model is not None:
        from gpt2 import find_model

        yield find_model(model)
        return
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    with TemporaryDirectory() as folder:
        torch.manual_seed(0)
        GPT2LMHeadModel(GPT2Config()).save_pretrained(folder)
        yield Path(folder)
