"""Scatters on CUDA, and the sort under them: their bits, their loads, and their grids."""

import numpy as np
import pytest
from support.counting import counter
from support.on_device import assert_bits_of_the_cpu, grids_of, launch_on_gpu

from graph.engines.cuda import compiler
from graph.engines.dtypes import bfloat16
from graph.verify.bits.operands import Case, Maker


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("outer", "rows", "n", "inner"),
    [(2, 40, 129, 3), (1, 1, 1024, 2), (2, 3000, 1025, 1), (1, 7, 4500, 1)],
)
def test_sorted_runs_have_the_bits_of_the_cpu(gpu_in_both_orders, dtype, outer, rows, n, inner):
    """An index and its negative twin are in one run."""
    m, shape = Maker(dtype), (outer, n, inner)
    each, cases = m.integers(-rows, rows, inner, n, outer).T, []
    for indices in (each, np.broadcast_to(each[:1, :, :1], shape)):
        strided = m.normal(outer, rows + 1, 2 * inner)[:, 1:, ::2]
        cases.append(Case("scatter", [strided], [indices, m.normal(*shape)], (1,)))
        cases.append(Case("gather_grad", [m.normal(*strided.shape)], [indices, m.normal(*shape)]))
    integers = [each, m.integers(-(2**62), 2**62, *shape)]
    cases.append(Case("gather_grad", [m.integers(0, 9, outer, rows, inner)], integers))
    ins = [m.integers(0, rows, n), m.normal(n, inner)]
    cases.append(Case("embedding_grad", [m.normal(rows, inner)], ins))
    assert all("runs" in grids_of(case, 2)[-1].kernel for case in cases)
    assert_bits_of_the_cpu(cases)


def test_a_run_adds_narrow_values_without_rounding_the_sum(gpu):
    table, g = np.zeros((2, 1), "float32"), np.ones((601, 1), bfloat16())
    launch_on_gpu("embedding_grad", [table], [np.arange(601) % 2, g])
    assert table.tolist() == [[301], [300]]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("outer", "n", "inner", "k"),
    [(700, 1, 2, 1), (50, 33, 3, 33), (2, 2100, 1, 2100), (1, 3100, 2, 1030), (2, 5000, 1, 3)],
)
def test_a_sort_within_and_across_tiles_is_the_cpus(gpu_in_both_orders, dtype, outer, n, inner, k):
    x = Maker(dtype).normal(outer, n, inner).round(1)
    x[:, ::97] = np.nan
    orders = (0, 0), (1, 1)
    assert_bits_of_the_cpu(Case("sort", [np.full((outer, k, inner), -1)], [x], it) for it in orders)


def flat(kernel, n, rows):
    """n values go to the first `rows` places of a line of n."""
    m = Maker("float32")
    out, indices, values = m.normal(1, n, 1), m.integers(0, rows, 1, n, 1), m.normal(1, n, 1)
    if kernel == "embedding_grad":
        return Case(kernel, [out[0]], [indices[0, :, 0], values[0]])
    return Case(kernel, [out], [indices, values], (0,) if kernel == "scatter" else ())


def counting_views(source):
    """Every index, and every position of a sort, is read or written through a View."""
    header = compiler.source_files()["view.cuh"].read_text()
    counting = header.replace("return data[", "return events++, data[")
    return source.replace('#include "view.cuh"', counting)


@pytest.mark.parametrize("kernel", ["gather_grad", "scatter", "embedding_grad"])
@pytest.mark.parametrize("all_equal", [False, True])
def test_the_loads_for_each_index_grow_only_with_the_levels_of_the_sort(
    emulator, monkeypatch, kernel, all_equal
):
    count = counter(monkeypatch, counting_views)
    for n in (2**10, 2**14):
        # A merge past the first tile bisects a run, with two loads at each step.
        merges = sum(2 * (level + 1) + 3 for level in range(10, n.bit_length() - 1))
        assert 3 * n < count(flat(kernel, n, 1 if all_equal else n)) < (12 + merges) * n


@pytest.mark.parametrize("kernel", ["gather_grad", "scatter", "embedding_grad"])
def test_few_indices_take_few_grids(kernel):
    """One of them checks the indices."""
    assert [len(grids_of(flat(kernel, n, n))) for n in (128, 1024, 2048)] == [2, 3, 4]


def test_indices_that_columns_share_are_sorted_once():
    table, g = np.empty((500, 768), "float32"), np.empty((1024, 768), "float32")
    _, sort, _ = grids_of(Case("embedding_grad", [table], [np.zeros(1024, "int64"), g]))
    assert sort.blocks == 1
