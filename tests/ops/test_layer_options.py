"""Transposed convolutions, pools, resizing, embeddings and norms against PyTorch."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from support.against_torch import assert_close, ours, theirs
from support.models import builder
from support.primitives import PrimitiveEngine

from graph import GraphError, Parameter, ops


@pytest.fixture
def functional():
    return pytest.importorskip("torch").nn.functional


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def against_torch(name, arrays, engine="native", **options):
    twin = partial(getattr(pytest.importorskip("torch").nn.functional, name), **options)
    got = ours(partial(getattr(ops, name), **options), *arrays, engine=engine)
    assert_close(got, theirs(twin, *arrays), what=([x.shape for x in arrays], options))


@pytest.mark.parametrize("engine", ["native", "numpy"])
def test_transposed_convolutions_of_any_geometry(engine):
    rng = np.random.default_rng(0)
    for _ in range(30):
        axes, groups, ins, outs = (int(n) for n in rng.integers(1, 3, 4))
        size, stride, dilation, length = rng.integers(1, 5, (4, axes))
        extra = rng.integers(0, np.maximum(stride, dilation))
        covered = (length - 1) * stride + (size - 1) * dilation + 1
        options = {"stride": stride, "dilation": dilation, "output_padding": extra}
        options["padding"] = rng.integers(0, (covered + 1) // 2)
        options = {name: sizes.tolist() for name, sizes in options.items()}
        x, weight = normal(2, groups * ins, *length), normal(groups * ins, outs, *size)
        arrays = x, weight, normal(groups * outs)
        against_torch(f"conv_transpose{axes}d", arrays, engine, groups=groups, **options)


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
def test_same_padding_puts_the_odd_element_at_the_end():
    against_torch("conv1d", [normal(2, 2, 5), normal(3, 2, 4)], padding="same")


def test_a_gradient_penalty_stays_on_the_convolution_kernels():
    b, weight = builder(), Parameter(normal(3, 2, 3))
    x = b.input("x")
    penalty = (ops.grad(ops.tanh(ops.conv1d(x, weight)), x) ** 2).sum()
    profile = b.build(penalty).compile(backward=True).profile(normal(2, 2, 5))
    kernels = {row.kernel for row in profile.rows}
    assert {"conv2d", "conv2d_dx", "conv2d_dw"} <= kernels and "gather" not in kernels


def test_adaptive_pools_of_sizes_that_do_not_divide():
    for length, windows in product((1, 5, 7), (1, 2, 3, 4, 9)):
        against_torch("adaptive_avg_pool1d", [normal(2, length)], output_size=windows)
        for size in (windows, None), (None, windows), (4, windows):
            against_torch("adaptive_avg_pool2d", [normal(1, 6, length)], output_size=size)


def test_nearest_takes_the_elements_that_pytorch_takes(functional):
    """At 14 to 46, 26 to 22 and others, float32 rounds a position to below a whole number."""
    torch = pytest.importorskip("torch")
    cases = [(old, {"size": new}) for old, new in [(14, 46), (26, 22), (2, 82), (7, 3), (5, 5)]]
    cases += [(old, {"scale_factor": f}) for old, f in product((3, 10), (0.7, 1.1, 2.2, 10 / 3))]
    for (old, options), axes in product(cases, (1, 2)):
        x = np.arange(old**axes, dtype="float32").reshape(1, 1, *[old] * axes)
        want = functional.interpolate(torch.tensor(x), **options).numpy()
        assert_close(ours(partial(ops.interpolate, **options), x)[:1], [want], 0, (old, options))


@pytest.mark.parametrize("align_corners", [False, True])
def test_linear_modes_of_any_size(align_corners):
    targets = [{"size": n} for n in (1, 2, 5, 11)] + [{"scale_factor": f} for f in (1.1, 2, 2.6)]
    for options, (mode, x) in product(
        targets, [("linear", normal(2, 1, 5)), ("bilinear", normal(1, 2, 1, 4))]
    ):
        against_torch("interpolate", [x], mode=mode, align_corners=align_corners, **options)


def test_a_size_may_come_from_another_input(functional):
    b = builder()
    x, skip = b.input("x"), b.input("skip")
    step = b.build(ops.interpolate(x, (skip.shape[0], skip.shape[1]), mode="bilinear")).compile()
    for size in (5, 7), (2, 3):
        want = theirs(
            partial(functional.interpolate, size=size, mode="bilinear"), normal(1, 1, 3, 4)
        )
        assert_close([step(normal(1, 1, 3, 4), np.zeros(size))], want[:1])


def test_the_padding_row_gets_no_gradient_at_any_order(functional):
    torch, ids = pytest.importorskip("torch"), np.array([[1, 2, 1], [0, 1, 3]])

    def tied(embed, table, ids):
        """The row is also used in other ways, whose gradients it must keep."""
        return embed(ids, table, -3) ** 3 * table[1] + embed(ids, table) + table.sum(0)

    def their_slope(table, ids):
        y = tied(functional.embedding, table, ids).sum()
        return torch.autograd.grad(y, table, create_graph=True)[0]

    arrays = normal(4, 3), ids
    pairs = [
        (partial(tied, ops.embedding), partial(tied, functional.embedding)),
        (lambda table, ids: ops.grad(tied(ops.embedding, table, ids), table), their_slope),
    ]
    for function, twin in pairs:
        assert_close(ours(function, *arrays), theirs(twin, *arrays))

    b, table = builder(), Parameter(arrays[0])
    b.build(tied(ops.embedding, table, b.input("ids")).sum()).compile(backward=True)(ids)
    assert_close([table.grad], theirs(their_slope, *arrays)[:1])


@pytest.mark.parametrize("engine", ["native", PrimitiveEngine])
@pytest.mark.parametrize(("momentum", "shape"), [(None, (5, 3)), (0.3, (2, 3, 4))])
def test_batch_norm_counts_its_batches(momentum, shape, engine):
    torch = pytest.importorskip("torch")
    layer = torch.nn.BatchNorm1d(3, momentum=momentum, affine=False).double()
    mean, variance, count = (Parameter(x.numpy(), requires_grad=False) for x in layer.buffers())
    norm = partial(ops.batch_norm, momentum=momentum, num_batches_tracked=count)
    b = builder(engine)
    g = b.build(norm(ops.exp(norm(b.input("x"), mean, variance)), mean, variance))
    for step, run in enumerate((g.forward, g.forward, g.compile())):
        x = normal(*shape) + step
        run(x)
        layer(layer(torch.tensor(x)).exp())
    g.training = False
    g.forward(x)
    assert_close([mean.data, variance.data], [layer.running_mean, layer.running_var])
    assert count.data == 6


def frozen(*shape):
    return Parameter(np.ones(shape), requires_grad=False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.conv1d(x[None], normal(2, 4, 3)), r"\(batch, channels, length\)"),
        (lambda x: ops.conv1d(x, normal(2, 4, 6)), "covers 6 elements.* only 5"),
        (lambda x: ops.conv1d(x, normal(2, 4, 3), stride=(1, 1)), "stride must be one number,"),
        (lambda x: ops.conv_transpose1d(x, normal(2, 4, 3)), "takes 2 channels"),
        (lambda x: ops.conv_transpose1d(x, normal(4, 1, 3), groups=3), "divide the 4 input"),
        (lambda x: ops.conv_transpose1d(x, normal(4, 1, 2), padding=3), "leaves nothing"),
        (lambda x: ops.conv_transpose1d(x, normal(4, 1, 3), padding="same"), "a whole number"),
        (lambda x: ops.conv_transpose1d(x, normal(4, 1, 3), None, 2, 0, 2), "smaller than"),
        (lambda x: ops.interpolate(x), "either size or scale_factor"),
        (lambda x: ops.interpolate(x, 3, 2), "either size or scale_factor"),
        (lambda x: ops.interpolate(x, 3, mode="bicubic"), "mode is one of .* not 'bicubic'"),
        (lambda x: ops.interpolate(x, 3, mode="bilinear"), "2 axes to resize"),
        (lambda x: ops.interpolate(x, (3, 3)), "size must be one number,"),
        (lambda x: ops.interpolate(x, scale_factor=0.1), r"gives the sizes \[0.5\]"),
        (lambda x: ops.interpolate(x, 3, align_corners=True), "no meaning for mode 'nearest'"),
        (lambda x: ops.embedding([0], x[0], padding_idx=4), "padding_idx 4 is out of range"),
        (lambda x: ops.layer_norm(x, normalized_shape=(5, 4)), "does not end in normalized_shape"),
        (lambda x: ops.rms_norm(x, normal(5), normalized_shape=(4, 5)), r"have shape \(4, 5\)"),
        (lambda x: ops.batch_norm(x, frozen(4), frozen(4), momentum=None), "num_batches_tracked"),
        (lambda x: ops.batch_norm(x, frozen(4), frozen(4), num_batches_tracked=0), "Parameter"),
    ],
)
def test_bad_arguments(function, message):
    with pytest.raises(GraphError, match=message):
        ours(function, normal(2, 4, 5))
