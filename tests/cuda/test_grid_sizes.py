"""The norms' and the optimizers' grids fill a GPU, and their sizes change no bit."""

import numpy as np
import pytest
from support.grids import H100_MULTIPROCESSORS, lowered, shaped
from support.on_device import assert_bits_of_the_cpu

from graph.engines.cuda.launches import updates
from graph.verify.bits.operands import Case, Maker


def norm_grad(given, blank, rows, n):
    outs = [blank(rows, n), blank(n), blank(n)]
    return Case(
        "norm_grad", outs, [given(rows, n), given(rows, n), None, given(rows, 2), None], (1,)
    )


def adamw(given, hyper, steps, sizes):
    outs = [(given(n), None, given(n), given(n), None, step) for n, step in zip(sizes, steps)]
    ins = [*map(given, sizes), hyper, None]
    return Case("adamw", [t for state in outs for t in state], ins, (0, 0, *[1] * len(sizes)))


def blocks(case):
    return {grid.kernel: grid.blocks for grid in lowered(case).grids}


def test_the_sums_over_a_norms_rows_fill_the_multiprocessors():
    launched = blocks(norm_grad(shaped, shaped, 1024, 256))
    assert launched["norm_block_sums_kernel"] >= H100_MULTIPROCESSORS


@pytest.mark.parametrize("size", [2**16, 2**26])
def test_an_update_fills_the_multiprocessors_without_a_block_for_every_few_elements(size):
    case = adamw(shaped, shaped(6, dtype="float64"), [shaped(dtype="int64")], [size])
    assert H100_MULTIPROCESSORS <= blocks(case)["adamw_kernel"] <= 2**15


def test_a_norms_gradient_over_many_rows_has_the_bits_of_the_cpu(gpu_in_both_orders):
    m = Maker("float32")
    assert_bits_of_the_cpu([norm_grad(m.normal, m.blank, 64 * 32 + 37, 35)])


@pytest.mark.parametrize("chunk", [256, 768, 2048])
def test_an_update_has_the_bits_of_the_cpu_in_chunks_of_any_size(gpu, monkeypatch, chunk):
    monkeypatch.setattr(updates, "_chunk", lambda to, entries: chunk)
    m, sizes = Maker("float32"), [2500, 0, 1, 768]
    hyper = np.array([0.1, 0.01, 0, 0.9, 0.99, 1e-8])
    steps = [np.array(3 * i) for i in range(len(sizes))]
    assert_bits_of_the_cpu([adamw(lambda n: m.uniform(0, 1, n), hyper, steps, sizes)])
