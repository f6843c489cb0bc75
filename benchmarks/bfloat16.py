"""bfloat16 beside our own float32, and beside PyTorch in both dtypes.

    decoding  GPT-2's seconds a token at batch 1
    step      the time and the memory of a training step
    adapters  the memory that adapters on a frozen GPT-2 train in
    loss      where the training of a small GPT ends

Sides that are timed have a process each, and take short turns. It needs Linux and the `bench`
extra, and downloads nothing. To time one part quickly:

    python benchmarks/bfloat16.py --only decoding --alone
"""

import argparse
import os

from dtypes import adapters, decoding, learning, step
from dtypes.sides import gpt2_files, sides
from machine import describe_machine, unwind_on_sigterm

PARTS = ("decoding", "adapters", "step", "loss")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--alone", action="store_true", help="leave PyTorch out")
    add(
        "--compile", action="store_true", help="decode under torch.compile too, which takes minutes"
    )
    add("--model", help="a GPT-2's folder or name, in place of 124M random weights")
    add("--workload", choices=("gpt-tiny", "gpt-mid", "gpt-odd"), default="gpt-mid")
    add("--rounds", type=int, default=10)
    add("--steps", type=int, default=1000, help="of training, for the loss")
    args = parser.parse_args()
    if min(args.rounds, args.steps) < 1:
        parser.error("every count must be at least 1")
    if args.alone and args.compile:
        parser.error("--compile is for PyTorch, which --alone leaves out")
    return args


def main() -> None:
    args = parse_arguments()
    unwind_on_sigterm()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiets PyTorch's profiler
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    print(describe_machine([name.split()[0] for name in sides(args)]), flush=True)
    if {"decoding", "adapters"} & {*args.only}:
        with gpt2_files(args.model) as folder:
            if "decoding" in args.only:
                decoding.run(args, folder)
            if "adapters" in args.only:
                adapters.run(args, folder)
    if "step" in args.only:
        step.run(args)
    if "loss" in args.only:
        learning.run(args)


if __name__ == "__main__":
    main()
