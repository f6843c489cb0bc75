"""Data-parallel training of a GPT: `mpiexec -n 2 python examples/train_mpi.py`."""

from __future__ import annotations

import argparse
import time
import zlib
from pydoc_data.topics import topics

import numpy as np
from gpt import GPT, Config
from mpi4py import MPI

import graph
from graph import Builder, ops, optim


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=16, help="rows a step, on each rank")
    args = parser.parse_args()

    comm = MPI.COMM_WORLD
    neighbours = comm.Split_type(MPI.COMM_TYPE_SHARED).Get_size()  # they share this machine's cores
    graph.set_num_threads(max(1, graph.get_num_threads() // neighbours))

    config = Config(vocabulary=256, dropout=0.1)
    model, b = GPT(config), Builder()
    g = b.build(ops.cross_entropy(model(b.input("x")), b.input("y")))
    step = g.compile(optim.AdamW(model.parameters(), lr=3e-3), comm=comm)

    text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8)
    rng = np.random.default_rng(comm.Get_rank())  # each rank draws its own rows
    offsets, start = np.arange(config.context), time.perf_counter()
    for i in range(1, args.steps + 1):
        places = rng.integers(0, len(text) - config.context, (args.batch, 1)) + offsets
        loss = step(text[places], text[places + 1])
        if i % 50 == 0 or i == args.steps:
            mean = comm.allreduce(float(loss)) / comm.Get_size()
            rate = i * comm.Get_size() * places.size / (time.perf_counter() - start)
            if comm.Get_rank() == 0:
                print(f"step {i}: loss {mean:.3f}, {rate:,.0f} tokens/s", flush=True)

    digests = comm.allgather(zlib.crc32(b"".join(p.data.tobytes() for p in model.parameters())))
    if comm.Get_rank() == 0:
        print(f"{len(digests)} ranks hold the same weights: {len(set(digests)) == 1}")


if __name__ == "__main__":
    main()
