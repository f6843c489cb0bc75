"""The matmul kernel: every element is one chain of sums in the order of k, on every path."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import launch

from graph.engines import _kernels
from graph.engines.native import HAS_FMA
from graph.engines.program import Program
from graph.engines.tensor import Tensor

# (m, n, k). Between them: each tile height and edge, thin and flipped products, several passes,
# column blocks and chunks, and nothing at all.
SHAPES = [
    *[(m, 75, 37) for m in range(1, 16)],
    *[(15, n, 9) for n in range(1, 18)],
    (1, 1, 1),
    (1, 1100, 131),
    (3, 200, 700),
    (9, 1030, 70),
    (300, 1, 90),
    (32, 10, 64),
    (53, 35, 1100),
    (101, 70, 300),
    (50, 600, 33),
    (130, 70, 1030),
    (2, 1024, 1024),
    (1, 4200, 20),
    (20, 24, 1),
    (20, 24, 0),
    (0, 5, 3),
    (5, 0, 3),
]

LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "reversed rows": lambda x: x[::-1].copy()[::-1],
    "spread": lambda x: np.repeat(x[:, ::-1], 2, axis=1)[:, ::-2],
}


pytestmark = pytest.mark.usefixtures("isa")


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return np.dtype(request.param)


def short_floats(rng, shape, dtype):
    """Products of these are exact, fused or not, while their sums round at every step."""
    limit = 2 ** (np.finfo(dtype).nmant // 2)
    return (rng.integers(-limit, limit, shape) * 2.0 ** rng.integers(-16, -8, shape)).astype(dtype)


def chain(a, b):
    total = np.zeros_like(a @ b)
    for k in range(a.shape[-1]):
        total += a[..., :, k, None] * b[..., None, k, :]
    return total


def multiply(a, b, threads=1):
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = np.full((*batch, a.shape[-2], b.shape[-1]), np.nan, a.dtype)
    launch.native("matmul", [out], [a, b], [None], threads)
    return out


def test_every_shape_and_layout_sums_in_order(dtype):
    rng = np.random.default_rng(0)
    for m, n, k in SHAPES:
        a, b = short_floats(rng, (m, k), dtype), short_floats(rng, (k, n), dtype)
        expected = chain(a, b)
        for left, right, threads in itertools.product(LAYOUTS, LAYOUTS, (1, 3)):
            got = multiply(LAYOUTS[left](a), LAYOUTS[right](b), threads)
            assert np.array_equal(got, expected), (m, n, k, left, right, threads)


def test_accumulating_continues_each_chain(dtype):
    rng = np.random.default_rng(1)
    for m, n, k in (1, 1043, 131), (3, 37, 40), (45, 1, 9), (70, 83, 600), (29, 31, 1600):
        a, b = short_floats(rng, (m, k), dtype), short_floats(rng, (k, n), dtype)
        expected, cut = chain(a, b), k // 3
        for left, right, threads in itertools.product(LAYOUTS, LAYOUTS, (1, 3)):
            got = multiply(a[:, :cut], b[:cut])
            ins = [LAYOUTS[left](a[:, cut:]), LAYOUTS[right](b[cut:])]
            launch.native("matmul_accumulate", [got], ins, [], threads)
            assert np.array_equal(got, expected), (m, n, k, left, right, threads)


@pytest.mark.parametrize("threads", [2, 3])
def test_small_results_of_long_sums_pass_from_thread_to_thread(dtype, threads):
    rng = np.random.default_rng(8)
    program = Program(dtype, 2, (), (("add", (0, 1)), ("square", (2,))), (3,))
    for m, n, k in (32, 32, 1024), (29, 31, 771), (61, 50, 900):
        a, b, addend = (short_floats(rng, shape, dtype) for shape in ((k, m), (k, n), (m, n)))
        out = np.full((m, n), np.nan, dtype)
        launch.native("matmul", [out], [a.T, b, addend], [program], threads)
        assert_array_equal(out, np.square(chain(a.T, b) + addend))


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_few_rows_stream_a_large_matrix(dtype, layout):
    rng = np.random.default_rng(7)
    program = Program(dtype, 3, (), (("add", (0, 1)), ("add", (3, 2))), (4,))
    for m, n, k in (1, 1043, 131), (1, 35, 4099), (3, 560, 256):
        a, b, bias, residual = (short_floats(rng, s, dtype) for s in ((m, k), (k, n), n, (m, n)))
        expected = chain(a, b) + bias + residual
        for threads in 1, 2:
            got = np.full((m, n), np.nan, dtype)
            ins = [a, LAYOUTS[layout](b), bias, residual]
            launch.native("matmul", [got], ins, [program], threads)
            assert_array_equal(got, expected)


def test_a_transposed_left_side_is_packed_at_every_height(dtype):
    rng = np.random.default_rng(0)
    a = short_floats(rng, (40, 2048), dtype).T[:115]  # whose columns are whole pages apart
    b = short_floats(rng, (40, 130), dtype)
    expected = chain(a, b)
    for m in range(13, len(a)):
        assert np.array_equal(multiply(a[:m], b), expected[:m]), m


def test_products_are_fused_where_the_isa_can(isa, dtype):
    near_one = 1 + np.finfo(dtype).eps
    a = np.tile(np.array([-1, near_one], dtype), (9, 1))
    b = np.tile(np.array([[near_one * near_one], [near_one]], dtype), (1, 21))
    fused = HAS_FMA[isa]
    for rows, layout in itertools.product((1, 9), LAYOUTS.values()):
        assert_array_equal(multiply(a[:rows], layout(b)), np.finfo(dtype).eps ** 2 * fused)


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_bits_do_not_depend_on_neighbours_or_threads(dtype, layout):
    rng = np.random.default_rng(1)
    a = rng.standard_normal((70, 1000)).astype(dtype)
    b = LAYOUTS[layout](rng.standard_normal((1000, 300)).astype(dtype))
    whole = multiply(a, b)
    assert_allclose(whole, a.astype("float64") @ b, rtol=0, atol=2000 * np.finfo(dtype).eps)
    for threads in (2, 4, 6, 7):
        assert_array_equal(multiply(a, b, threads), whole)
    for rows in (1, 2, 4, 5, 13):
        assert_array_equal(multiply(a[31 : 31 + rows], b, 2), whole[31 : 31 + rows])
    for cols in (1, 3, 17):
        assert_array_equal(multiply(a, b[:, 5 : 5 + cols], 2), whole[:, 5 : 5 + cols])


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(200, 150, 1100), (64, 48, 3000), (2100, 70, 530)],
    ids=["shared", "small tiles", "tall"],
)
def test_many_threads_give_the_bits_of_one(dtype, m, n, k):
    rng = np.random.default_rng(9)
    a, b, bias = (rng.standard_normal(shape, dtype) for shape in ((m, k), (k, n), n))
    program = Program(dtype, 2, (), (("add", (0, 1)), ("relu", (2,))), (3,))
    expected = np.maximum(multiply(a, b) + bias, 0)
    for ins in [a, np.asfortranarray(b), bias], [np.asfortranarray(a), b, bias]:
        for threads in 1, 2, 3, 7, 16, 64:
            got = np.full((m, n), np.nan, dtype)
            launch.native("matmul", [got], ins, [program], threads)
            assert np.array_equal(got, expected), threads


@pytest.mark.parametrize(
    ("left", "right"),
    [((3,), (3,)), ((2, 1), (3,)), ((), (2, 3)), ((4, 2), ()), ((2, 1, 2), (1, 3, 1)), ((0,), ())],
)
def test_leading_axes_broadcast(dtype, left, right):
    rng = np.random.default_rng(2)
    for (m, n, k), threads in itertools.product([(29, 40, 50), (1, 20, 9), (20, 1, 9)], (1, 2, 8)):
        a = short_floats(rng, (*left, m, k), dtype)
        b = short_floats(rng, (*right, n, k), dtype).swapaxes(-1, -2)
        assert_array_equal(multiply(a, b, threads), chain(a, b))


def test_stride_zero_operands(dtype):
    rng = np.random.default_rng(3)
    for a_shape, b_shape in itertools.product([(1, 30), (20, 1)], [(1, 25), (30, 1)]):
        a = np.broadcast_to(short_floats(rng, a_shape, dtype), (20, 30))
        b = np.broadcast_to(short_floats(rng, b_shape, dtype), (30, 25))
        assert_array_equal(multiply(a, b), chain(a, b))


def test_nothing_around_a_strided_output_is_written(dtype):
    rng = np.random.default_rng(4)
    for (m, n, k), layout in itertools.product(SHAPES, ("rows", "columns")):
        a, b = short_floats(rng, (m, k), dtype), short_floats(rng, (k, n), dtype)
        frame = np.full((m + 2, n + 20), 7, dtype)
        launch.native("matmul", [frame[1:-1, 3 : 3 + n]], [a, LAYOUTS[layout](b)], [None], 2)
        assert_array_equal(frame, np.pad(chain(a, b), ((1, 1), (3, 17)), constant_values=7))


def test_nan_stays_in_its_row_and_column(dtype):
    a, b = np.zeros((14, 11), dtype), np.zeros((11, 19), dtype)
    a[3, 10], b[0, 18] = np.nan, np.inf
    expected = np.zeros((14, 19), dtype)
    expected[3] = expected[:, 18] = np.nan
    for rows, layout in itertools.product((4, 14), LAYOUTS.values()):
        assert_array_equal(multiply(layout(a[:rows]), layout(b)), expected[:rows])


# Extras as shapes over (batch, m, n), then constants, steps and outputs. Register 0 is the product.
EPILOGUES = {
    "bias": (["n"], (), [("add", (0, 1))], (2,)),
    "bias first": (["n"], (), [("add", (1, 0))], (2,)),
    "column": (["m1"], (), [("add", (0, 1))], (2,)),
    "scalar": ([""], (), [("add", (0, 1))], (2,)),
    "constant": ([], (0.5,), [("add", (0, 1))], (2,)),
    "doubled": ([], (), [("add", (0, 0))], (1,)),
    "residual": (["n", "bmn"], (), [("add", (0, 1)), ("add", (2, 3))], (4,)),
    "three adds": (["n", "mn"], (), [("add", (0, 1)), ("add", (3, 2)), ("add", (4, 1))], (5,)),
    "both sums": (["n", "bmn"], (), [("add", (0, 1)), ("add", (3, 2))], (4, 3)),
    "sum, then scaled": (["n"], (3.0,), [("add", (0, 1)), ("multiply", (3, 2))], (3, 4)),
    "scaled, then sum": (["n"], (3.0,), [("add", (0, 1)), ("multiply", (3, 2))], (4, 3)),
    "product kept": (["n"], (), [("add", (0, 1))], (2, 0)),
    "product reused": (["n"], (), [("add", (0, 1)), ("multiply", (2, 0))], (3,)),
    "relu": (["n"], (), [("add", (0, 1)), ("relu", (2,))], (3,)),
    "relu, then sum": (["bmn"], (), [("relu", (0,)), ("add", (2, 1))], (3,)),
    "sum and relu": (["n"], (), [("add", (0, 1)), ("relu", (2,))], (2, 3)),
    "relu of an extra": (["mn"], (), [("relu", (1,))], (2,)),
    "gated": (["bmn"], (), [("multiply", (0, 1))], (2,)),
    "copied": ([], (), [], (0, 0)),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_an_epilogue_gives_the_bits_of_a_separate_map(dtype, name):
    rng = np.random.default_rng(5)
    extra_axes, constants, steps, outputs = EPILOGUES[name]
    program = Program(dtype, 1 + len(extra_axes), constants, tuple(steps), outputs)
    shapes = [(1, 21, 9), (3, 70, 600), (17, 1, 8), (1, 1, 3), (55, 37, 1100), (7, 9, 0)]
    for (m, n, k), layout in itertools.product(shapes, ("rows", "columns")):
        sizes = {"b": 2, "m": m, "n": n, "1": 1}
        a = rng.standard_normal((2, m, k)).astype(dtype)
        b = LAYOUTS[layout](rng.standard_normal((k, n)).astype(dtype))
        extras = [
            rng.standard_normal([sizes[x] for x in axes]).astype(dtype) for axes in extra_axes
        ]
        got, expected, reference = np.full((3, len(outputs), 2, m, n), np.nan, dtype)
        launch.native("matmul", list(got), [a, b, *extras], [program], 3)
        launch.native("map", list(expected), [multiply(a, b), *extras], [program])
        assert_array_equal(got, expected)
        launch.numpy("matmul", list(reference), [a, b, *extras], [program])
        scale = np.abs(reference).max()
        assert_allclose(got, reference, rtol=0, atol=100 * np.finfo(dtype).eps * scale)


@pytest.mark.parametrize("step", [("relu", (0,)), ("relu_grad", (0, 1)), ("relu_grad", (1, 0))])
def test_rectifiers_in_registers_treat_special_values_as_map_does(dtype, step):
    special = np.array([np.nan, -np.inf, -1, -0.0, 0, 1, np.inf], dtype)
    program = Program(dtype, 2, (), (step,), (2,))
    for rows, layout in itertools.product((1, 3, 15), ("rows", "columns")):
        a = np.ones((rows, 2), dtype)
        b = LAYOUTS[layout](np.tile(np.repeat(special, 11), (2, 1)))
        gate = np.resize(special[:-1], (rows, b.shape[1]))
        got, expected = np.ones((2, *gate.shape), dtype)
        launch.native("matmul", [got], [a, b, gate], [program])
        launch.native("map", [expected], [multiply(a, b), gate], [program])
        assert got.tobytes() == expected.tobytes()


def test_an_epilogue_converts_other_dtypes(dtype):
    rng = np.random.default_rng(6)
    a, b = short_floats(rng, (9, 5), dtype), short_floats(rng, (5, 20), dtype)
    extra = rng.integers(-3, 3, 20)
    total, nonzero = np.empty((9, 20), dtype), np.empty((9, 20), bool)
    program = Program(dtype, 2, (), (("add", (0, 1)),), (2, 1))
    launch.native("matmul", [total, nonzero], [a, b, extra], [program])
    assert_array_equal(total, chain(a, b) + extra.astype(dtype))
    assert_array_equal(nonzero, np.broadcast_to(extra != 0, (9, 20)))


@pytest.mark.parametrize("size", [500, 1000, 2**24])
def test_scratch_is_bounded(dtype, size):
    matrix = Tensor(None, 0, (size, size), (size + 1, 1), dtype)
    kernel = _kernels.KERNELS.index("matmul")
    for a, b in itertools.product([matrix, matrix.swapped()], repeat=2):
        for threads, most in (2, 2**16), (64, 2**21 + 2**16), (256, 2**21 + 2**16):
            assert _kernels.scratch(kernel, [matrix], [a, b], [None], threads) <= most
