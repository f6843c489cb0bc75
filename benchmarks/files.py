"""The time of a save and a load, beside the same calls with their checksums switched off.

    python benchmarks/files.py [--mib 256] [--rounds 41] [--folder .]

The two take turns within each round. A share is the median over the rounds of that round's share.
"""

import argparse
import os
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
from tables import print_table
from timing import seconds_of

import graph
from graph.weights import tensor_file

TENSORS = 64


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_turn(g: graph.Graph, path: Path, checked: bool) -> list[float]:
    with nullcontext() if checked else mock.patch.object(tensor_file, "checksum", lambda *_: 0):
        save = seconds_of(lambda: graph.save(path, g))
        cached = seconds_of(lambda: graph.load(path, g))
        evict(path)
        return [save, seconds_of(lambda: graph.load(path, g)), cached]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    args = parser.parse_args()

    rng, size = np.random.default_rng(0), (args.mib << 20) // 4 // TENSORS
    params = [graph.Parameter(rng.random(size, np.float32), f"w{i}") for i in range(TENSORS)]
    g, seconds = graph.Builder().build(*params), np.zeros((args.rounds, 2, 3))
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for times in seconds:
            for checked in rng.permutation(2):
                times[checked] = one_turn(g, Path(folder, "weights"), bool(checked))

    plain, whole = np.median(seconds, 0) * 1e3
    shares = np.median(1 - seconds[:, 0] / seconds[:, 1], 0)
    calls = "save", "load from disk", "load just after the save"
    rows = [
        [c, f"{a:.1f}", f"{b:.1f}", f"{s:.0%}"] for c, a, b, s in zip(calls, whole, plain, shares)
    ]
    title = f"{args.mib} MiB in {TENSORS} tensors, on {graph.get_num_threads()} threads"
    print_table(title, ["call", "ms", "ms with no checksums", "their share"], rows)


if __name__ == "__main__":
    main()
