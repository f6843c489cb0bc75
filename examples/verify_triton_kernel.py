"""Gates two Triton kernels in bfloat16: one is batch invariant, and one is not.

Both compute x @ weight with sums in float32. The second splits the sum among more programs when
there are few rows, to fill the GPU, and keeps the parts in bfloat16. So a row's bits depend on the
size of its batch.

With a GPU, the first passes the profile triton_cuda_bf16. With none the kernels run under Triton's
interpreter: the comparisons are still made, but the profile fails both, and the exit status is 1.

    python examples/verify_triton_kernel.py
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

import numpy as np
import torch
from ml_dtypes import bfloat16

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as each kernel is defined

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

from graph import verify  # noqa: E402

DEPTH, WIDTH = 64, 16
FEW_ROWS, PARTS = 8, 4


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    """Rounds a finite float32 to nearest even. On a GPU `x.to(tl.bfloat16)` does that, but the
    interpreter truncates."""
    bits = x.to(tl.uint32, bitcast=True)
    bits += 0x7FFF + ((bits >> 16) & 1)
    return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def multiply(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, depth: tl.constexpr, width: tl.constexpr
) -> None:
    """Each program sums `depth` terms for one row. out is (rows, parts, width)."""
    part = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    k, n = tl.arange(0, depth), tl.arange(0, width)
    # The interpreter holds bfloat16 as integers, so all arithmetic comes after these casts.
    row = tl.load(x + part * depth + k).to(tl.float32)
    block = tl.load(weight + (tl.program_id(1) * depth + k[:, None]) * width + n).to(tl.float32)
    tl.store(out + part * width + n, to_bfloat16(tl.sum(row[:, None] * block, 0)))


@triton.jit
def add_parts(out: tl.tensor, parts: tl.tensor, count: tl.constexpr, width: tl.constexpr) -> None:
    row, n = tl.program_id(0), tl.arange(0, width)
    block = tl.load(parts + (row * count + tl.arange(0, count)[:, None]) * width + n)
    tl.store(out + row * width + n, to_bfloat16(tl.sum(block.to(tl.float32), 0)))


def whole(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(len(x), WIDTH)
    multiply[len(x), 1](out, x, weight, DEPTH, WIDTH)
    return out


def split_k(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if len(x) > FEW_ROWS:
        return whole(x, weight)
    parts, out = x.new_empty(len(x), PARTS, WIDTH), x.new_empty(len(x), WIDTH)
    multiply[len(x), PARTS](parts, x, weight, DEPTH // PARTS, WIDTH)
    add_parts[(len(x),)](out, parts, PARTS, WIDTH)
    return out


def on_device(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype("float32")).to(DEVICE, torch.bfloat16)


def gate(kernel: Callable[..., torch.Tensor]) -> verify.ForwardInvarianceReport:
    rng = np.random.default_rng(0)
    samples = [rng.normal(size=(n, DEPTH)).astype(bfloat16) for n in (5, 1, 3)]
    weight = rng.normal(size=(DEPTH, WIDTH)).astype(bfloat16)

    def function(batch: verify.Batch) -> torch.Tensor:
        x = on_device(batch["x"])
        return kernel(x.flatten(0, 1), on_device(weight)).unflatten(0, x.shape[:2])

    return verify.check_batch_invariance(
        function,
        samples,
        reference=lambda batch: batch["x"] @ weight.astype("float64"),
        configs=verify.build_config_matrix(chunk_size=None),
        tolerance="accumulating",
        profile="triton_cuda_bf16",
        name=kernel.__name__,
    )


def main() -> int:
    reports = [gate(whole), gate(split_k)]
    for report in reports:
        print(report.invariance.results[0].op)
        for row in report.rows:
            verdict = "pass" if row.passed else "FAIL"
            print(f"  {verdict}  {row.configs[0]:<26}{row.transform:<13}{row.max_abs:.2g}")
        for problem in (*report.invariance.results[0].problems, *report.invariance.problems):
            print(f"  {problem}")
        print("  GREEN" if report else "  RED")
    return 0 if reports[0] and not reports[1] else 1


if __name__ == "__main__":
    sys.exit(main())
