"""Float32 matmul beside NumPy's BLAS, in one run, on one thread and on all.

Both write into an existing array, from the same operands. Prints a Markdown table, and fails if any
row is slower than TARGET times NumPy. The first line names OpenBLAS's kernels: if they are not the
best for this CPU, choose those with OPENBLAS_CORETYPE, such as SkylakeX for AVX-512.
"""

import argparse
import statistics
import sys
from functools import partial

import numpy as np
from fma_peak import fma_peak
from threadpoolctl import threadpool_info, threadpool_limits
from timing import Run, burst, wait_until_idle

import graph
from arena import Arena
from graph.engines.launch import Launch
from graph.engines.native import NativeEngine
from graph.engines.tensor import Tensor

# (M, N, K)
SHAPES: list[tuple[int, ...]] = [(32, 64, 64), (256, 192, 64), (128, 512, 784), (1024, 1024, 256)]
LAYOUTS = {"A @ B": (False, False), "A @ B.T": (False, True), "A.T @ B": (True, False)}
TARGET = 0.95


def operand(rows: int, cols: int, transposed: bool) -> tuple[np.ndarray, Tensor]:
    """Starts on a cache line, as arena blocks do: that helps both sides."""
    memory = np.random.default_rng(rows).standard_normal(rows * cols + 16, np.float32)
    array = memory[-memory.ctypes.data % 64 // 4 :][: rows * cols]
    if transposed:
        return array.reshape(cols, rows).T, Tensor.of(array.reshape(cols, rows)).swapped()
    return array.reshape(rows, cols), Tensor.of(array.reshape(rows, cols))


def contenders(shape: tuple[int, ...], layout: str, threads: int) -> tuple[Run, Run]:
    """Ours and NumPy's, checked against each other."""
    m, n, k = shape
    a, a_tensor = operand(m, k, LAYOUTS[layout][0])
    b, b_tensor = operand(k, n, LAYOUTS[layout][1])
    out, out_tensor = operand(m, n, False)
    engine = NativeEngine(Arena())
    engine.threads = threads
    launch = Launch("matmul", [out_tensor], [a_tensor, b_tensor], [None])
    _, launch.scratch = operand(1, engine.scratch_bytes(launch) // 4, False)
    ours = engine.replay([launch]).run
    ours()
    np.testing.assert_allclose(out, a @ b, rtol=0, atol=1e-6 * k)
    return ours, partial(np.matmul, a, b, out)


def compare(shapes: list[tuple[int, ...]], threads: int, rounds: int) -> bool:
    """Prints the rows for one thread count, and returns whether all met the target."""
    peak = fma_peak(threads)
    cases = [(shape, layout) for shape in shapes for layout in LAYOUTS]
    with threadpool_limits(threads):
        sides = list(zip(*[contenders(shape, layout, threads) for shape, layout in cases]))
        times = np.empty((2, len(cases), rounds))
        for number in range(rounds):
            for side, runs in enumerate(sides):
                wait_until_idle()
                times[side, :, number] = [burst(run) for run in runs]
    ratios = []
    for (shape, layout), *seconds in zip(cases, *times):
        ours, numpy = (2e-9 * np.prod(shape) / statistics.median(side) for side in seconds)
        ratios.append(statistics.median(seconds[1] / seconds[0]))  # round by round
        cells = f"{ours:.1f} | {numpy:.1f} | {ratios[-1]:.2f}x | {ours / peak:.0%}"
        print(f"| {', '.join(map(str, shape))} | `{layout}` | {threads} | {cells} |", flush=True)
    return min(ratios) >= TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=3, type=int, action="append", metavar=("M", "N", "K"))
    parser.add_argument("--rounds", type=int, default=31, help="the median of these is reported")
    args = parser.parse_args()
    shapes = args.shape or SHAPES
    if args.rounds < 1 or min(map(min, shapes)) < 1:
        parser.error("sizes and rounds must be positive")
    libraries = [info for info in threadpool_info() if info["user_api"] == "blas"]
    if not libraries:
        sys.exit("threadpoolctl cannot find NumPy's BLAS, so its threads cannot be set")
    blas = libraries[0]
    print(
        f"pinarena's {graph.provenance()['isa']} kernels; NumPy {np.__version__} with "
        f"{blas['internal_api']} {blas['version']}, {blas.get('architecture', 'default')} kernels\n"
    )
    print("| M, N, K | layout | threads | pinarena, GFLOP/s | NumPy | ratio | of FMA peak |")
    print("|---|---|---|---|---|---|---|")
    counts = sorted({1, graph.get_num_threads()})
    met = [compare(shapes, threads, args.rounds) for threads in counts]
    if not all(met):
        sys.exit(f"slower than {TARGET}x NumPy in at least one row")


if __name__ == "__main__":
    main()
