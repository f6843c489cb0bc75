"""The orders of docs/numbers.md, written again in plain NumPy, give the bits of the kernels."""

from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
from support import launch, rows
from support.rows import FLOATS, assert_same_bits, normal, poisoned

from graph.engines import _kernels
from graph.engines.native import HAS_FMA
from graph.engines.program import single

pytestmark = FLOATS


@pytest.fixture(params=[isa for isa in _kernels.ISAS if HAS_FMA[isa]])
def run(request):
    return lambda *call: launch.native(*call, threads=3, isa=request.param)


def runs(terms, length):
    return [terms[start : start + length] for start in range(0, len(terms), length)]


def add(total, term):
    return total + term


def add_product(total, factors):
    exact = Fraction(float(factors[0])) * Fraction(float(factors[1])) + Fraction(float(total))
    return type(total)(float(exact))


def in_order(terms, dtype="float64", step=add):
    return reduce(step, terms, np.dtype(dtype).type(0))


def by_halves(terms):
    terms = np.pad(
        terms, (0, 2 ** (len(terms) - 1).bit_length() - len(terms)), constant_values=-0.0
    )
    while len(terms) > 1:
        terms = terms[: len(terms) // 2] + terms[len(terms) // 2 :]
    return terms[0]


def by_lanes(terms, *how):
    return by_halves(np.float64([in_order(terms[lane::16], *how) for lane in range(16)]))


def by_chunks(terms, length, *how):
    return in_order(by_lanes(chunk, *how) for chunk in runs(terms, length))


def formula(run, name, x):
    x = np.atleast_1d(x)
    run("map", [y := np.empty_like(x)], [x], (single(name, x.dtype, (None,)),))
    return y


def spread(seed, shape, dtype):
    """Numbers of many sizes, so that a sum in another order has other bits."""
    return normal(seed, shape, dtype) * 2 ** normal(seed + 9, shape, dtype)


@pytest.mark.parametrize("n", [5, 100, 3000])
def test_reduce_is_by_halves(run, dtype, n):
    x = spread(0, (7, n), dtype)
    expected = np.array([[by_halves(row) / x.dtype.type(3)] for row in x])
    assert_same_bits(rows.reduce(run, x[..., None], 0, 3.0), [expected])


@pytest.mark.parametrize("n", [27, 1100])
def test_softmax_is_by_lanes(run, dtype, n):
    x, g = spread(0, (2, 5, n), dtype)
    for row, grad, y, dx in zip(x, g, *rows.softmax(run, x, g, 0)):
        terms = formula(run, "exp", row - row.max())
        assert_same_bits([y], [terms * (1 / by_lanes(terms)).astype(dtype)])
        assert_same_bits([dx], [(grad - by_lanes(grad * y).astype(dtype)) * y])


def test_the_rows_exponential_is_the_elementwise_one_down_to_zero(run, dtype):
    lowest = np.log(np.finfo(dtype).smallest_subnormal)
    x = np.append(np.linspace(2 * lowest, 0, 200_000), [-np.inf, -1e30, -0.0]).astype(dtype)[None]
    g = np.zeros_like(x)
    g[0, 0] = -1  # the gradient of log_softmax is then exp(x) for every other element
    run("softmax_grad", [dx := np.empty_like(x)], [g, x], (1,))
    assert_same_bits([dx[0, 1:]], [formula(run, "exp", x[0, 1:])])


def test_cross_entropy_adds_its_rows_in_order(run, dtype):
    x, targets = spread(0, (90, 40), dtype), np.arange(90) % 40
    shifted = x - x.max(1, keepdims=True)
    sums = np.array([by_lanes(terms) for terms in formula(run, "exp", shifted)], dtype)
    losses = formula(run, "log", sums) - shifted[np.arange(90), targets]
    loss, _ = rows.cross_entropy(run, x, targets, np.ones((), dtype), 2)
    assert_same_bits([loss], [(in_order(losses) / 90).astype(dtype)])


def test_a_norms_row_is_by_short_chunks(run, dtype):
    x, n = spread(0, (3, 1100), dtype), 1100
    run("norm", [np.empty_like(x), stats := poisoned((3, 2), dtype)], [x, None, None], (0.1, 1))
    for row, (mean, rstd) in zip(x, stats):
        assert mean == (by_chunks(row, 512, dtype) / n).astype(dtype)
        squares = by_chunks(np.stack([row - mean] * 2, 1), 512, dtype, add_product)
        assert rstd == 1 / np.sqrt((squares / n + 0.1).astype(dtype))


def test_a_norms_parameter_gradients_are_by_groups_and_blocks(run, dtype):
    def over_rows(terms, step):
        groups = [in_order(group, dtype, step) for group in runs(terms, 4)]
        return in_order(in_order(block, dtype) for block in runs(groups, 8)).astype(dtype)

    x, g = spread(0, (2, 103, 9), dtype)
    z, _, dweight, dbias = rows.norm(run, x, g, None, None, 1)
    assert_same_bits(dweight, [over_rows(pairs, add_product) for pairs in np.stack([g, z]).T])
    assert_same_bits(dbias, [over_rows(column, add) for column in g.T])


@pytest.mark.parametrize("shape", [(300, 2, 1), (90, 2, 43), (2, 2, 2100)])
def test_a_channel_is_by_chunks(run, dtype, shape):
    x, (means, variances) = spread(0, shape, dtype), poisoned((2, 2), dtype)
    run("batch_stats", [means, variances], [x], ())
    for channel, mean, variance in zip(np.float64(x).swapaxes(0, 1), means, variances):
        terms = np.pad(channel - channel[0, 0], ((0, 0), (0, -shape[2] % 16))).ravel()
        shift, square = (by_chunks(it, 2048) / channel.size for it in (terms, terms * terms))
        assert mean == (channel[0, 0] + shift).astype(dtype)
        assert variance == (square - shift * shift).astype(dtype)


def test_squares_are_by_chunks_of_each_tensor(run, dtype):
    tensors = [spread(n, n, dtype) for n in (2100, 7, 5000)]
    run("sum_squares", [total := np.array(np.nan)], tensors, ())
    chunks = [chunk for x in tensors for chunk in runs(np.float64(x), 2048)]
    assert total == in_order(by_lanes(chunk * chunk) for chunk in chunks)
