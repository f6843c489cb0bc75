"""Depthwise and 1x1 convolutions beside PyTorch's, in float32 and in alternating turns.

Each of the three products is timed alone, and PyTorch gets the faster of its two layouts for each.
For all three together it keeps one layout, and may take both gradients in one call. Prints a
Markdown table for each kind, and fails if all three together are slower than PyTorch's in any row.
"""

import argparse
import ctypes
import sys
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np
import torch
from tables import print_table
from timing import Run, burst, wait_until_idle

import graph
from arena import Arena
from graph.engines.launch import Launch
from graph.engines.native import NativeEngine
from graph.engines.tensor import Tensor


class Layer(NamedTuple):
    ins: int
    outs: int
    side: int
    size: int = 1
    stride: int = 1

    @property
    def groups(self) -> int:
        return 1 if self.size == 1 else self.ins

    @property
    def name(self) -> str:
        channels = f"{self.ins}to{self.outs}" if self.size == 1 else self.ins
        return f"{self.size}x{self.size}s{self.stride}-{channels}-{self.side}x{self.side}"


def depthwise(channels: int, side: int, size: int, stride: int = 1) -> Layer:
    return Layer(channels, channels, side, size, stride)


KINDS = {
    "depthwise": [
        *(depthwise(144, 56, 3), depthwise(144, 56, 3, 2)),  # MobileNetV2
        *(depthwise(384, 14, 3), depthwise(576, 14, 3, 2), depthwise(960, 7, 3)),
        *(depthwise(240, 28, 5), depthwise(1152, 7, 5)),  # EfficientNet-B0
        *(depthwise(96, 56, 7), depthwise(384, 14, 7), depthwise(768, 7, 7)),  # ConvNeXt-T
        *(depthwise(75, 37, 3), depthwise(203, 19, 5, 2)),  # odd sizes
    ],
    "1x1": [
        *(Layer(24, 144, 56), Layer(144, 24, 56), Layer(40, 240, 28), Layer(240, 40, 28)),
        *(Layer(96, 576, 14), Layer(576, 96, 14), Layer(160, 960, 7), Layer(960, 160, 7)),
        Layer(128, 256, 28, stride=2),  # a shortcut
        *(Layer(37, 101, 19), Layer(101, 37, 37)),  # odd sizes
    ],
}
PRODUCTS = ("forward", "dx", "dweight")
LAYOUTS = (torch.contiguous_format, torch.channels_last)


def keep_freed_memory() -> None:
    """PyTorch allocates its results, and would pay for page faults if glibc gave them back."""
    trim_threshold, mmap_max = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def ours(layer: Layer, operands: list[torch.Tensor], threads: int) -> tuple[list[Run], list[Any]]:
    """A run for each product, and the arrays that they write."""
    engine = NativeEngine(Arena())
    engine.threads = threads
    results = [torch.empty_like(operand).numpy() for operand in operands]
    g, x, weight = (Tensor.of(operand.numpy()) for operand in operands)
    params = *[layer.stride] * 2, *[layer.size // 2] * 2, 1, 1, layer.groups
    inputs = (x, weight, None), (g, weight), (g, x)
    runs: list[Run] = []
    for kernel, result, ins in zip(("conv2d", "conv2d_dx", "conv2d_dw"), results, inputs):
        launch = Launch(kernel, [Tensor.of(result)], ins, params)
        launch.scratch = Tensor.of(torch.empty(engine.scratch_bytes(launch) // 4).numpy())
        runs.append(engine.replay([launch]).run)
    return runs, results


def theirs(layer: Layer, operands: list[torch.Tensor], layout: Any) -> list[Callable[[], Any]]:
    """A run for each product, and one for both gradients."""
    g, x, weight = (operand.to(memory_format=layout) for operand in operands)
    window = [layer.stride] * 2, [layer.size // 2] * 2, [1, 1], False, [0, 0], layer.groups
    backward = partial(torch.ops.aten.convolution_backward.default, g, x, weight, None, *window)
    wanted = [True, False, False], [False, True, False], [True, True, False]
    forward = partial(torch.convolution, x, weight, None, *window)
    return [forward, *(partial(backward, mask) for mask in wanted)]


def race(layer: Layer, batch: int, threads: int, rounds: int) -> tuple[list[float], list[float]]:
    """Our seconds and our speed-ups: for each product, and for all three."""
    side = (layer.side - 1) // layer.stride + 1
    operands = [
        torch.randn(batch, layer.outs, side, side),
        torch.randn(batch, layer.ins, layer.side, layer.side),
        torch.randn(layer.outs, layer.ins // layer.groups, layer.size, layer.size),
    ]
    runs, results = ours(layer, operands, threads)
    peers = [theirs(layer, operands, layout) for layout in LAYOUTS]
    for run in runs:
        run()
    for forward, dx, dweight, _ in peers:
        for result, expected in zip(results, (forward(), dx()[0], dweight()[1])):
            if not (torch.from_numpy(result) - expected).abs().max() <= 1e-4 * expected.abs().max():
                sys.exit(f"{layer.name}: our results differ from PyTorch's")
    our_rounds, their_rounds = [], []
    for _ in range(rounds):
        wait_until_idle()
        seconds = [burst(run) for run in runs]
        our_rounds.append([*seconds, sum(seconds)])
        wait_until_idle()
        their_rounds.append([[burst(run) for run in peer] for peer in peers])
    mine, peer = np.array(our_rounds), np.array(their_rounds)
    ratios = [np.median(peer[..., i] / mine[:, None, i], axis=0).min() for i in range(3)]
    totals = np.hstack([peer[..., :3].sum(2), peer[..., 0] + peer[..., 3]])
    ratios.append(np.median(totals / mine[:, None, 3], axis=0).min())
    return [median(column) for column in mine.T], ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="kinds, or parts of layers' names such as 7x7s1")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--threads", type=int, default=graph.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5, help="the median of these is reported")
    args = parser.parse_args()
    if min(args.batch, args.threads, args.rounds) < 1:
        parser.error("the batch, the threads and the rounds must be positive")
    labels = {layer: f"{kind} {layer.name}" for kind, layers in KINDS.items() for layer in layers}
    for case in args.cases:
        if not any(case in label for label in labels.values()):
            parser.error(f"{case!r} matches none of: {', '.join(labels.values())}")
    keep_freed_memory()
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(
        f"pinarena's {graph.provenance()['isa']} kernels and PyTorch {torch.__version__}, with "
        f"batch {args.batch} on {args.threads} threads. Cells give our time and our speed-up."
    )
    slower = []
    for kind, layers in KINDS.items():
        chosen = [x for x in layers if any(case in labels[x] for case in args.cases or [""])]
        if not chosen:
            continue
        raced = {x.name: race(x, args.batch, args.threads, args.rounds) for x in chosen}
        rows = [
            [name, *(f"{seconds * 1e3:.3f} ms, {ratio:.2f}x" for seconds, ratio in zip(*cells))]
            for name, cells in raced.items()
        ]
        columns = zip(*(ratios for _, ratios in raced.values()))
        rows.append(["geometric mean", *(f"{geometric_mean(column):.2f}x" for column in columns)])
        print_table(kind, ["layer", *PRODUCTS, "all three"], rows)
        slower += [name for name, (_, ratios) in raced.items() if ratios[-1] < 1]
    if slower:
        sys.exit(f"slower than PyTorch: {', '.join(slower)}")


if __name__ == "__main__":
    main()
