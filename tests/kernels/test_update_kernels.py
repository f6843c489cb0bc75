"""accumulate, sum_squares, adamw and sgd."""

import numpy as np
import pytest
from support import launch
from support.rows import FLOATS, assert_close, assert_same_bits, native, normal

pytestmark = pytest.mark.usefixtures("isa")
SHAPES = [(3,), (0,), (), (130, 257), (17,), (20001,)]
DECAYS = [1, 1, 0, 1, 0, 1]


def tensors(seed, dtype):
    return [normal([seed, i], shape, dtype) for i, shape in enumerate(SHAPES)]


@FLOATS
@pytest.mark.parametrize("run", [native(), native(3), launch.numpy])
def test_accumulate_assigns_over_poison_and_adds(dtype, run):
    sources, before = tensors(0, dtype), tensors(1, dtype)
    to = [x.copy() if adds else np.full_like(x, np.nan) for x, adds in zip(before, DECAYS)]
    run("accumulate", to, sources, DECAYS)
    assert_same_bits(to, [a + b if adds else b for a, b, adds in zip(before, sources, DECAYS)])


def test_sum_squares_of_mixed_types_does_not_overflow_or_depend_on_threads():
    def total(run, xs):
        out = np.array(np.nan)
        run("sum_squares", [out], xs, ())
        return [out]

    mixed = tensors(0, "float32") + tensors(1, "float64")
    for xs in ([], mixed, [np.full(40, 1e30, "float32")]):
        assert_close(total(native(), xs), total(launch.numpy, xs))
        assert_same_bits(total(native(3), xs), total(native(), xs))


def train(run, kernel, dtype, hyper, maximize, clip):
    """The parameters after four steps."""
    parameters, state = tensors(0, dtype), []
    flags = (maximize,) if kernel == "sgd" else (maximize, int(kernel == "adam"))
    for p in parameters:
        if kernel != "sgd":
            count = np.array(0, dtype if clip else "int64")
            state += [p, None, np.zeros_like(p), np.zeros_like(p), None, count]
        else:
            state += [p, None, np.full_like(p, np.nan) if hyper[3] else None, np.array(0)]
    for step in range(1, 5):
        grads, squares = tensors(step, dtype), np.array(0.0) if clip else None
        if clip:
            run("sum_squares", [squares], grads, ())
        ins = [*grads, np.array(hyper, float), squares]
        run("sgd" if kernel == "sgd" else "adamw", state, ins, (*flags, *DECAYS))
        assert state[-1] == step
    return parameters


CASES = pytest.mark.parametrize(
    ("kernel", "hyper", "maximize", "clip"),
    [
        ("adamw", (0.01, 0.1, 0, 0.9, 0.999, 1e-8), 0, False),
        ("adamw", (0.01, 0.1, 2, 0, 0.9, 1e-3), 1, True),
        ("adam", (0.01, 0.1, 2, 0.9, 0.9, 1e-3), 1, True),
        ("sgd", (0.1, 0, 1e6, 0, 0, 0), 0, True),
        ("sgd", (0.1, 0.1, 0, 0.9, 0.3, 0), 1, False),
        ("sgd", (0.1, 0.1, 50, 0.9, 0, 1), 0, True),
    ],
)


@FLOATS
@CASES
def test_optimizers_follow_the_reference_on_any_threads(dtype, kernel, hyper, maximize, clip):
    case = (kernel, dtype, hyper, maximize, clip)
    result = train(native(), *case)
    assert_close(result, train(launch.numpy, *case))
    assert_same_bits(train(native(3), *case), result)


@CASES
def test_optimizers_follow_pytorch(kernel, hyper, maximize, clip):
    torch = pytest.importorskip("torch", reason="PyTorch is the oracle")
    lr, decay, max_norm, a, b, c = hyper
    parameters = [torch.from_numpy(p) for p in tensors(0, "float64")]
    groups = [{"params": [p], "weight_decay": decay * d} for p, d in zip(parameters, DECAYS)]
    if kernel != "sgd":
        kind = torch.optim.Adam if kernel == "adam" else torch.optim.AdamW
        optimizer = kind(groups, lr, (float(a), b), c, maximize=bool(maximize))
    else:
        optimizer = torch.optim.SGD(groups, lr, a, b, nesterov=bool(c), maximize=bool(maximize))
    for step in range(1, 5):
        for p, g in zip(parameters, tensors(step, "float64")):
            p.grad = torch.from_numpy(g)
        if clip:
            torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        optimizer.step()
    expected = [p.numpy() for p in parameters]
    assert_close(train(native(), kernel, "float64", hyper, maximize, clip), expected)


MIXES = pytest.mark.parametrize(
    "dtypes", [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float32", "bfloat16")]
)


def widened(arrays):
    return [x if x is None or x.dtype != "bfloat16" else x.astype("float32") for x in arrays]


@MIXES
def test_accumulate_rounds_once(dtypes):
    targets, sources = tensors(0, dtypes[0]), tensors(1, dtypes[1])
    expected = widened([x.copy() for x in targets])
    native()("accumulate", expected, widened(sources), DECAYS)
    native(3)("accumulate", targets, sources, DECAYS)
    assert_same_bits(targets, [x.astype(dtypes[0]) for x in expected])


@MIXES
@pytest.mark.parametrize("kernel", ["adamw", "sgd"])
@pytest.mark.parametrize("run", [native(3), launch.numpy])
def test_an_update_starts_from_a_master_only_where_that_is_current(kernel, dtypes, run):
    shape, hyper = (130, 257), np.array([0.1, 0.1, 0, 0.9, 0.5, 1e-3])
    exact, grad = normal(0, shape, "float32"), normal(1, shape, dtypes[1])
    rounded, is_current = exact.astype("bfloat16"), normal(2, shape, "float32") > 0

    def updated(p, master, grad):
        moments = [np.ones(shape, "float32") for _ in range(1 if kernel == "sgd" else 3)]
        flags = (0, 1) if kernel == "sgd" else (0, 0, 1)
        run(kernel, [p, master, *moments, np.array(1)], [grad, hyper, None], flags)
        return [p, *moments]

    for master in None, np.where(is_current, exact, np.float32(9)):
        start = np.where(is_current & (master is not None), exact, rounded.astype("float32"))
        p, *moments = updated(start, None, grad.astype("float32"))
        found = updated(rounded.astype(dtypes[0]), master, grad)
        assert_same_bits(found, [p.astype(dtypes[0]), *moments])
        assert master is None or master.tobytes() == p.tobytes()
