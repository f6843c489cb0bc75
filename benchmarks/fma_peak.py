"""This machine's float32 peak: nothing but independent fused multiply-adds, on every thread."""

import ctypes
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import cycle
from pathlib import Path
from threading import Barrier

# The widest vectors that the machine has, whether or not our kernels use them.
SOURCE = """
#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, CHAINS = 24 };
#else
enum { LANES = 4, CHAINS = 12 };
#endif
typedef float vec __attribute__((vector_size(4 * LANES)));
volatile vec factor, sink;

/* Returns how many floating-point operations it did. */
double burn(long rounds) {
    vec x = factor, sums[CHAINS];
    for (int i = 0; i < CHAINS; i++) sums[i] = factor;
    for (long round = 0; round < rounds; round++) {
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) sums[i] += sums[i] * x;
    }
    for (int i = 0; i < CHAINS; i++) sink = sums[i];
    return 2.0 * LANES * CHAINS * rounds;
}
"""
ROUNDS = 10_000_000  # about 20 ms
TRIES = 25


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "burn.so")
        flags = ["-O3", "-march=native", "-mtune=generic", "-ffp-contract=fast", "-shared", "-fPIC"]
        command = [os.environ.get("CC", "cc"), *flags, "-x", "c", "-", "-o", str(path)]
        subprocess.run(command, input=SOURCE, text=True, check=True)
        library = ctypes.CDLL(str(path))
    library.burn.argtypes, library.burn.restype = [ctypes.c_long], ctypes.c_double
    return library


def fma_peak(threads: int) -> float:
    """GFLOP/s of all the threads together, at the best of a few tries."""
    cpus, together = cycle(sorted(os.sched_getaffinity(0))), Barrier(threads)
    kernel, best = _library().burn, 0.0

    def burn(rounds: int) -> float:
        together.wait()
        return kernel(rounds)

    # Left to the scheduler, threads this short-lived can share one core.
    with ThreadPoolExecutor(
        threads, initializer=lambda: os.sched_setaffinity(0, [next(cpus)])
    ) as pool:
        for _ in range(TRIES):
            start = time.perf_counter()
            operations = sum(pool.map(burn, [ROUNDS] * threads))
            best = max(best, operations / (time.perf_counter() - start))
    return best / 1e9


if __name__ == "__main__":
    for count in sorted({1, os.cpu_count() or 1}):
        print(f"{count} threads: {fma_peak(count):.1f} GFLOP/s")
