"""Small inputs with one right answer: on three engines, uncompiled and compiled, with poison on."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.models import assert_clean, assert_same_bits, builder, uncompiled_step
from support.primitives import PrimitiveEngine

from graph import GraphError, Parameter, ops, optim

INF = np.inf


@pytest.fixture(params=["native", "numpy", PrimitiveEngine])
def engine(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["uncompiled", "compiled"])
def compiled(request):
    return request.param


@pytest.fixture
def passes(compiled):
    """Makes a graph's forward and backward one call, with a reset between them where one fits."""

    def of(g):
        def both(*inputs):
            outputs = g.forward(*inputs)
            g.arena.reset(retain=True)
            g.backward()
            return outputs

        return g.compile(backward=True) if compiled else both

    return of


@pytest.fixture
def run(engine, passes):
    """The result, then the gradient of its sum for each float operand. Those are parameters, since
    a compiled step gives no other gradients, and the rest are inputs."""

    def call(function, *given):
        b, operands, inputs = builder(engine), [], []
        for x in map(np.asarray, given):
            if x.dtype.kind == "f":
                operands.append(Parameter(x.astype("float32")))
            else:
                operands.append(b.input(f"x{len(inputs)}"))
                inputs.append(x)
        y = function(*operands)
        g = b.build(y.sum(), y)
        _, result = passes(g)(*inputs)
        assert_clean(g.arena)
        return result, *(p.grad for p in g.parameters())

    return call


def lists(arrays):
    return [x.tolist() for x in arrays]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_a_fully_masked_row_is_zero_and_leaves_the_others(run):
    def attention(q, k, v, mask):
        return ops.attention(q, k, v, 2, mask=mask)

    q, k, v = normal(3, 1, 5, 6)
    others = np.arange(5) != 2
    y, dq, dk, dv = run(attention, q, k, v, np.tile(others[:, None], 5))
    assert not y[:, 2].any()
    assert not dq[:, 2].any()
    without = run(attention, q[:, others], k, v, np.ones((4, 5), bool))
    assert_same_bits((y[:, others], dq[:, others]), without[:2])
    np.testing.assert_allclose((dk, dv), without[2:], atol=1e-6, equal_nan=False)


def test_logsumexp_of_minus_infinity(run):
    assert lists(run(ops.logsumexp, [-INF, -INF])) == [-INF, [0, 0]]
    assert lists(run(ops.logsumexp, [-INF, 1])) == [1, [0, 1]]
    by_rows = run(lambda x: ops.logsumexp(x, axis=1), [[-INF, -INF], [-INF, 1]])
    assert lists(by_rows) == [[-INF, 1], [[0, 0], [0, 1]]]


def test_the_sum_of_powers_at_zero_has_gradient_one(run):
    assert lists(run(lambda x: (x ** [0, 1, 2]).sum(), 0.0)) == [1, 1]
    assert lists(run(lambda x: x**0 + x**1 + x**2, 0.0)) == [1, 1]


@pytest.mark.parametrize("op", [ops.hypot, ops.arctan2])
def test_gradients_at_the_origin_are_zero(run, op):
    assert lists(run(op, 0.0, 0.0)) == [0, 0, 0]


def test_a_mean_loss_with_every_target_ignored_is_zero(run):
    assert lists(run(ops.cross_entropy, normal(2, 3), [-100, -100])) == [0, [[0, 0, 0]] * 2]


@pytest.mark.parametrize(
    ("ids", "targets", "words"),
    [
        ([0, 5], [0, 0], "embedding.*5.*4"),
        ([0, -1], [0, 0], "embedding.*-1.*4"),
        ([0, 1], [0, 9], "cross_entropy.*9.*3"),
        ([0, 1], [-7, 0], "cross_entropy.*-7.*3"),
    ],
)
def test_an_index_out_of_range_updates_nothing(engine, compiled, ids, targets, words):
    def trainer():
        table, b = Parameter(normal(4, 3)), builder(engine)
        g = b.build(ops.cross_entropy(ops.embedding(b.input("ids"), table), b.input("targets")))
        opt = optim.AdamW([table], lr=0.1)
        return g, table, g.compile(opt) if compiled else uncompiled_step(g, opt)

    (g, table, step), (_, undisturbed, same_step) = trainer(), trainer()
    good = {"ids": np.array([0, 1]), "targets": np.array([2, 0])}
    for _ in range(2):  # as the first call, and as a replay
        with pytest.raises(GraphError, match=words):
            step(ids=np.array(ids), targets=np.array(targets))
        assert_clean(g.arena)
        assert_same_bits(table.data, undisturbed.data)
        assert step(**good) == same_step(**good)
    assert_same_bits(table.data, undisturbed.data)


def test_embedding_gradients_add_over_ids_and_uses(run):
    def thrice(ids, table):
        return ops.embedding(ids, table).sum() + ops.embedding([2], table).sum() + table[1].sum()

    assert run(ops.embedding, [0, 0], np.ones((2, 1)))[1].tolist() == [[2], [0]]
    assert run(thrice, [0, 0], np.ones((4, 1)))[1].tolist() == [[2], [1], [1], [0]]


def test_broadcast_gradients_keep_their_shapes(run):
    _, da, db = run(ops.multiply, np.ones((4, 1)), np.ones((1, 4)))
    assert_array_equal(da, np.full((4, 1), 4, "float32"), strict=True)
    assert_array_equal(db, np.full((1, 4), 4, "float32"), strict=True)


VIEWS = {
    "sliced": lambda x: np.repeat(x, 2, axis=0)[::2, ::-1],
    "transposed": lambda x: x.T,
    "stride 0": lambda x: np.broadcast_to(x[0], x.shape),
    "Fortran order": np.asfortranarray,
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_layout_gives_the_contiguous_result(engine, passes, view):
    w, b = Parameter(normal(19, 5)), builder(engine)
    y = ops.gelu(b.input("x") @ w)
    step, x, results = passes(b.build(y.sum(), y)), VIEWS[view](normal(19, 19)), []
    for given in (x, x.copy(order="C"), x):  # the last replays a plan
        w.grad = None
        results.append((*step(given), w.grad))
    assert_same_bits(results[0], results[1])
    assert_same_bits(results[2], results[1])


def test_a_row_has_the_same_bits_alone_and_in_a_batch(compiled):
    b, x = builder(), normal(21, 1000)
    g = b.build(b.input("x") @ Parameter(normal(1000, 1000)))
    product = g.compile() if compiled else g.forward
    whole = product(x)
    for rows in (0, 20, slice(7, 8)):
        assert_same_bits(product(x[rows]), whole[rows])


# Each backward leaves part of a gradient untouched, or adds into it piece by piece.
PARTIAL_WRITES = {
    "matmul": lambda w: w @ w,
    "slices": lambda w: w[1:3].sum() + w[2:, ::2].sum(),
    "embedding": lambda w: ops.embedding([3, 3], w),
    "take_along_axis": lambda w: ops.take_along_axis(w, [[0, 0, 1, 1]], 0),
    "split": lambda w: ops.split(w, 2)[1],
    "attention": lambda w: ops.attention(w[None], w[None], w[None], 2, causal=True),
    "conv2d": lambda w: ops.conv2d(w[None, None], w[None, None, :1, :1], stride=2),
    "max_pool2d": lambda w: ops.max_pool2d(w[None, None], 3),
}


@pytest.mark.parametrize("name", PARTIAL_WRITES)
def test_the_first_write_to_a_gradient_assigns(engine, passes, name):
    w, b = Parameter(normal(4, 4)), builder(engine)
    step = passes(b.build((PARTIAL_WRITES[name](w) * b.input("scale")).sum()))
    opt, grads = optim.SGD([w], lr=1), []
    for scale in (1, np.nan, 1):  # the second pass leaves NaN in every buffer that the third reuses
        opt.zero_grad()
        step(np.array(scale, "float32"))
        grads.append(w.grad.copy())
    assert np.isnan(grads[1]).any()
    assert_same_bits(grads[2], grads[0])
