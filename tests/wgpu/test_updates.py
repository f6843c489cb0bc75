"""accumulate, sum_squares, adamw and sgd, and the bundles that carry their grids."""

from math import fsum

import numpy as np
import pytest
from support import launch
from support.on_wgpu import PAGE, new_engine
from support.rows import assert_same_bits, normal

from graph.engines.dtypes import bfloat16
from graph.engines.errors import BadIndexError
from graph.engines.launch import Launch
from graph.verify.bits.operands import Case, Mirror

RULES = pytest.mark.parametrize("kernel", ["adamw", "sgd"])
# The last is longer than all that a dispatch can bind within the small limits.
SIZES = [3, 0, 1025, 9001, *range(20), 5 * PAGE // 4 + 1]


def update(kernel, sizes, dtype="float32", count=2, beta2=0.5):
    """With every state that the kernel takes. A narrow parameter has a master, stale in places."""
    outs = []
    for n in sizes:
        master = normal([0, n], n, "float32")
        p, master[::3] = master.astype(dtype), 9
        moments = [abs(normal([i, n], n, "float32")) for i in range(3 if kernel == "adamw" else 1)]
        outs += [p, None if dtype == "float32" else master, *moments, np.array(count)]
    grads = [normal([4, n], n, dtype) for n in sizes]
    ins = [*grads, np.array([0.1, 0.2, 1.5, 0.9, beta2, 1e-3]), np.array(9.0)]
    flags = (1, 1) if kernel == "adamw" else (1,)
    return Case(kernel, outs, ins, (*flags, *[n % 2 for n in sizes]))


def results(engine, case):
    mirror = Mirror(engine)
    mirror.launch(case.kernel, case.outs, case.ins, case.params)
    return [mirror.read(out) for out in case.outs if out is not None]


def on_the_cpu(case):
    launch.native(case.kernel, case.outs, case.ins, case.params)
    return [out for out in case.outs if out is not None]


def assert_near(found, expected):
    """The driver may not fuse a multiply-add, and that can tip a bfloat16's rounding."""
    for got, want in zip(found, expected, strict=True):
        rtol = 2**-7 if got.dtype == bfloat16() else 1e-6
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, 1e-6)


def squares(engine, tensors):
    return results(engine, Case("sum_squares", [np.array(np.nan)], tensors))[0]


@RULES
def test_an_update_with_masters_follows_the_cpu_across_small_pages(kernel):
    case = update(kernel, SIZES, bfloat16())
    assert_near(results(new_engine(small=True), case), on_the_cpu(case))


@pytest.mark.parametrize("count", [0, 999, 10**6, 2**33])
def test_the_bias_correction_holds_at_any_step(count):
    case = update("adamw", [50], count=count, beta2=1 - 1 / (count + 1000))
    assert_near(results(new_engine(), case), on_the_cpu(case))


@RULES
def test_gradients_that_are_not_finite_spread_as_on_the_cpu(kernel):
    case = update(kernel, [8])
    case.ins[0][:4] = np.nan, np.inf, -np.inf, 1e30
    found = results(new_engine(), case)
    assert np.isfinite(found[0]).tolist() == [False] * 3 + [True] * 5
    assert_near(found, on_the_cpu(case))


def test_accumulate_has_the_bits_of_the_cpu_for_mixed_dtypes_across_small_pages():
    dtypes = [(bfloat16(), "float32") if n % 3 else ("float32", bfloat16()) for n in SIZES]
    targets = [normal([0, n], n, it[0]) for n, it in zip(SIZES, dtypes)]
    sources = [normal([1, n], n, it[1]) for n, it in zip(SIZES, dtypes)]
    for target in targets[1::2]:
        target[...] = np.nan
    case = Case("accumulate", targets, sources, tuple(1 - i % 2 for i in range(len(SIZES))))
    assert_same_bits(results(new_engine(small=True), case), on_the_cpu(case))


def test_sum_squares_has_the_range_and_nearly_the_precision_of_float64():
    engine, x = new_engine(), normal(0, 5000, "float64")
    narrow = [(x * scale).astype("float32") for scale in (1, 5e37, 1e-25, 1e-44, 0)]
    spread = np.ldexp(x, np.arange(5000) % 250 - 140).astype("float32")
    largest = np.full(2048, np.finfo("float32").max)
    lists = [[it] for it in (*narrow, spread, largest, x * 1e150, x * 1e-160)]
    for tensors in *lists, [*narrow, x], [], [np.empty(0, "float32")]:
        expected = fsum(it for t in tensors for it in t.astype(float) ** 2)
        assert squares(engine, tensors) == pytest.approx(expected, rel=1e-12, abs=0)
    assert squares(engine, [np.full(3, 1e154)]) == np.inf


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sum_squares_keeps_nan_and_infinity(dtype):
    engine = new_engine()
    for special in [-np.inf], [np.nan], [np.inf, -np.nan]:
        x = normal(0, 5000, dtype)
        x[3000 : 3000 + len(special)] = special
        np.testing.assert_array_equal(squares(engine, [x[:9], x]), abs(special[-1]))


def test_sum_squares_has_the_same_bits_within_any_limits():
    tensors = [normal([0, n], n, "float32") for n in SIZES]
    assert squares(new_engine(small=True), tensors) == squares(new_engine(), tensors)


def test_sum_squares_of_more_tensors_than_a_table_or_a_chunk_holds():
    engine, n = new_engine(), 2500
    x, total = (
        engine.memory.upload(np.arange(n, dtype="float32")),
        engine.memory.upload(np.ones(())),
    )
    engine.launch("sum_squares", [total], [x.narrow(0, i, 1) for i in range(n)], ())
    assert engine.memory.download(total) == sum(i * i for i in range(n))


def dispatches_of(engine, case):
    it = Mirror(engine).launch_of(case.kernel, case.outs, case.ins, case.params)
    return engine.prepare([it], reused=False).groups[0]


@RULES
def test_a_hundred_parameters_take_two_dispatches(kernel):
    assert len(dispatches_of(new_engine(), update(kernel, range(1, 101)))) == 2


def test_a_bundle_has_one_pipeline_however_its_tensors_fall_into_pages():
    engine, n = new_engine(small=True), 1500
    x = engine.memory.upload(np.arange(120 * n, dtype="float32"))
    rows = [x.narrow(0, n * i, n) for i in np.random.default_rng(0).permutation(120).tolist()]
    expected = engine.memory.download(x)
    for target, source in zip(rows[:60], rows[60:]):
        expected[target.offset :][:n] += expected[source.offset :][:n]
    batch = engine.prepare([Launch("accumulate", rows[:60], rows[60:], (1,) * 60)], reused=False)
    batch.queue()
    np.testing.assert_array_equal(engine.memory.download(x), expected)
    bundled = [it for it in batch.groups[0] if len(it.buffers) > 2]  # the others stage operands
    assert len({it.buffers for it in bundled}) > 10
    assert len({it.pipeline for it in bundled}) == 1


def test_nothing_changes_after_a_fault():
    mirror, x = Mirror(engine := new_engine()), normal(0, 9, "float32")
    cases = [update("adamw", [5, 3000]), update("sgd", [5, 3000])]
    cases += [Case("accumulate", [x], [x + 1], (1,)), Case("sum_squares", [np.array(7.0)], [x])]
    bad = [np.zeros((1, 1, 1), "float32")], [np.full((1, 1, 1), 5), np.zeros((1, 2, 1), "float32")]
    launches = [mirror.launch_of(it.kernel, it.outs, it.ins, it.params) for it in cases]
    with pytest.raises(BadIndexError):
        engine.commit([mirror.launch_of("gather", *bad), *launches])
    outs = [out for it in cases for out in it.outs if out is not None]
    assert_same_bits([*map(mirror.read, outs)], outs)
