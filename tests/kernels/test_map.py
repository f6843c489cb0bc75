"""The map kernel's interpreter: layouts, dtypes, aliasing and threads."""

import itertools

import numpy as np
import pytest
from support import launch

from graph.engines.dtypes import BOOL, DTYPE_NAMES, FLOAT32, FLOAT64, INT64, kind_of, named, widened
from graph.engines.program import MAX_INPUTS, MAX_STEPS, Program, single

DTYPES = [*map(named, DTYPE_NAMES)]

# Each of these rounds once, so the two engines must agree exactly.
EXACT = {"add": 2, "subtract": 2, "multiply": 2, "negative": 1, "maximum": 2, "less": 2, "where": 3}
LENGTHS = [1, 1, 2, 3, 7, 8, 16, 17, 33, 64, 130, 1100, 5000]

pytestmark = pytest.mark.usefixtures("isa")


def random_program(rng):
    dtype = DTYPES[rng.integers(3)]
    inputs, constants = (
        rng.integers(1, MAX_INPUTS + 1),
        tuple(rng.integers(-3, 4, rng.integers(9)).tolist()),
    )
    registers, steps = inputs + len(constants), []
    for name in rng.choice(list(EXACT), rng.choice([0, 1, 1, 2, 3, 16, MAX_STEPS])):
        steps.append((str(name), tuple(rng.integers(registers, size=EXACT[name]).tolist())))
        registers += 1
    outputs = (registers - 1, *rng.integers(registers, size=rng.integers(4)))
    return Program(dtype, inputs, constants, tuple(steps), outputs)


def random_shape(rng):
    while True:
        shape = tuple(rng.choice(LENGTHS, rng.integers(5)).tolist())
        if np.prod(shape) < 30_000:
            return shape


def random_view(rng, shape, dtype):
    """Dense half the time; otherwise permuted, sliced or reversed inside a larger array."""
    plain = rng.random() < 0.5
    order = np.arange(len(shape)) if plain else rng.permutation(len(shape))
    steps = [1 if plain else rng.choice([1, 1, 2, -1]) for _ in shape]
    padded = [shape[axis] * abs(steps[axis]) + (not plain) for axis in order]
    base = (rng.integers(-8, 9, padded) / 4).astype(dtype)
    view = np.asarray(base).transpose(np.argsort(order))
    return view[(*(slice(None, None, s) for s in steps), ...)][(*map(slice, shape), ...)]


def random_input(rng, shape, dtype):
    if rng.random() < 0.4:
        shape = tuple(n if rng.random() < 0.5 else 1 for n in shape)[rng.integers(len(shape) + 1) :]
    return random_view(rng, shape, dtype)


def whole(view):
    return view if view.base is None else view.base


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_layouts_and_aliases(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        program, shape = random_program(rng), random_shape(rng)
        dtypes = [program.dtype] * 6 + list(DTYPES)
        ins = [random_input(rng, shape, rng.choice(dtypes)) for _ in range(program.inputs)]
        reusable = [x for x in ins if x.shape == shape and rng.random() < 0.3]
        outs = [
            reusable.pop() if reusable else random_view(rng, shape, rng.choice(dtypes))
            for _ in program.outputs
        ]
        memory = [whole(x) for x in outs + ins]
        before = [x.copy() for x in memory]
        launch.numpy("map", outs, ins, [program])
        wanted = [x.copy() for x in memory]
        for x, saved in zip(memory, before):
            x[...] = saved
        launch.native("map", outs, ins, [program], threads=int(rng.integers(1, 4)))
        for got, want in zip(memory, wanted):
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_a_chain_in_registers_has_the_bits_of_its_steps_run_alone(dtype):
    rng = np.random.default_rng(0)
    values = np.array([0, -0.0, 1.1, -2.3, 0.7, 1e-40, np.inf, np.nan], dtype)
    links = {"add": 2, "subtract": 2, "multiply": 2, "relu": 1, "relu_grad": 2}
    for _ in range(60):
        shape = int(rng.integers(1, 40)), int(rng.choice([5, 16, 49, 64, 247, 1100]))
        shapes = shape, shape, (shape[0], 1), shape[1:]
        ins = [rng.choice(values, it, p=[0.16] * 6 + [0.02] * 2) for it in shapes]
        registers, steps = [*ins], []
        for name in map(str, rng.choice(list(links), rng.integers(2, 9))):
            args = rng.permutation(
                [len(registers) - 1, rng.integers(len(registers))][: links[name]]
            )
            steps.append((name, tuple(args.tolist())))
            operands = [registers[arg] for arg in args]
            registers.append(np.empty(shape, dtype))
            launch.native(
                "map", registers[-1:], operands, [single(name, dtype, (None,) * len(args))]
            )
        outputs = (
            len(registers) - 1,
            *rng.integers(4, len(registers), size=rng.integers(2)).tolist(),
        )
        outs = ins[: len(outputs)]  # in place
        launch.native("map", outs, ins, [Program(dtype, 4, (), tuple(steps), outputs)])
        for got, output in zip(outs, outputs):
            want = registers[output]
            np.testing.assert_array_equal(got, want)
            assert (np.signbit(got) == np.signbit(want))[got == got].all()


@pytest.mark.parametrize("shape", [(100_003,), (3, 20_001), (901, 67), (5, 7, 3001)], ids=str)
def test_any_thread_count_gives_the_same_bits(shape):
    rng = np.random.default_rng(0)
    x, bias = rng.normal(size=shape).astype(FLOAT32), rng.normal(size=shape[-1]).astype(FLOAT32)
    program = Program(FLOAT32, 2, (), (("add", (0, 1)), ("gelu_tanh", (2,))), (2, 3))
    total, activated = x + bias, np.empty_like(x)
    launch.native("map", [activated], [total], [single("gelu_tanh", FLOAT32, (None,))])
    for threads in (1, 2, 3, 7, 64):
        outs = [np.full_like(x, np.nan), np.full_like(x, np.nan)]
        launch.native("map", outs, [x, bias], [program], threads)
        assert outs[0].tobytes() == total.tobytes()
        assert outs[1].tobytes() == activated.tobytes()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(4, 4), (8, 24), (67, 131), (3, 40, 9)], ids=str)
def test_transposed_copies(shape, dtype):
    x = np.random.default_rng(0).integers(0, 2 if dtype == BOOL else 10**6, shape).astype(dtype).T
    out = np.empty(x.shape, dtype)
    launch.native("map", [out], [x], [single(None, INT64 if dtype == BOOL else dtype, (None,))])
    np.testing.assert_array_equal(out, x)


@pytest.mark.parametrize(
    ("source", "through", "target"), list(itertools.product(DTYPES, DTYPES[:3], DTYPES)), ids=str
)
def test_casts_pass_through_the_type_of_the_program(source, through, target):
    if kind_of(source) == "f":
        values = [0.0, -0.0, 0.1, -2.7, 1e-40, 2**24 + 1, 1e30, -1e30, np.inf, np.nan]
    else:
        values = [0, 1, -3, 2**24 + 1, 2**53 + 1, 2**60 + 2**36 + 1, 2**63 - 1, -(2**63)]
    x = np.array(values).astype(source)
    got, want = np.empty(x.shape, target), np.empty(x.shape, target)
    launch.native("map", [got], [x], [single(None, through, (None,))])
    launch.numpy("map", [want], [x], [single(None, through, (None,))])
    # NumPy 2.0 does not see that two bfloat16 NaNs match.
    np.testing.assert_array_equal(got.astype(widened(target)), want.astype(widened(target)))


def test_floats_saturate_as_integers_and_nan_is_zero():
    out = np.empty(5, INT64)
    x = np.array([np.nan, np.inf, -1e300, 2.0**63, -2.9])
    launch.native("map", [out], [x], [single(None, FLOAT64, (None,))])
    assert out.tolist() == [0, 2**63 - 1, -(2**63), 2**63 - 1, -2]


def test_fills_keep_every_bit_of_their_constant():
    integers, floats = np.empty((3, 37), INT64), np.empty((3, 37), FLOAT32)
    launch.native("map", [integers], [], [single(None, INT64, (2**62 + 1,))])
    launch.native("map", [floats], [], [single(None, FLOAT32, (-0.0,))])
    assert (integers == 2**62 + 1).all()
    assert floats.tobytes() == np.full((3, 37), -0.0, FLOAT32).tobytes()


def test_an_empty_output_writes_nothing():
    memory = np.ones((4, 5), FLOAT32)
    launch.native("map", [memory[:, :0]], [memory[:, :1]], [single("exp", FLOAT32, (None,))])
    assert (memory == 1).all()
