"""Calls every op with its samples spoilt. It must work or raise GraphError, and never crash."""

import contextlib

import numpy as np
from support.models import assert_clean

from arena import Arena, ArenaExhausted
from graph import Builder, GraphError
from graph.core.registry import REGISTRY, Sample

JUNK = [None, 0, 1, -1, -7, 2, 3, 2**31, 2**62, -(2**63), 2**70, 0.5, -0.0, float("nan"), 1e300]
JUNK += [True, "mean", (), (0,), (1, 1), (-1, 2), (2**40, 2**40), [], [1, 2], 1j, np.int8(2)]


def spoilt_array(x, rng):
    shape = list(x.shape)
    match rng.integers(6):
        case 0:
            return x.astype(rng.choice(["bool", "int64", "float32", "float64"]))
        case 1:
            return x * rng.choice([-1, 1000, 2**40]) if x.dtype != bool else ~x
        case 2:
            shape.insert(rng.integers(len(shape) + 1), int(rng.integers(3)))
        case 3 if shape:
            shape.pop(rng.integers(len(shape)))
        case 4 if shape:
            shape[rng.integers(len(shape))] = int(rng.integers(4))
        case _:
            shape = []
    return np.resize(x, shape)


def spoilt(sample, rng):
    arguments = dict(enumerate(sample.args)) | sample.kwargs
    for _ in range(rng.integers(1, 3)):
        key = list(arguments)[rng.integers(len(arguments))]
        if isinstance(arguments[key], np.ndarray) and rng.random() < 0.75:
            arguments[key] = spoilt_array(arguments[key], rng)
        else:
            arguments[key] = JUNK[rng.integers(len(JUNK))]
    args = [arguments.pop(position) for position in range(len(sample.args))]
    return Sample(*args, **arguments)


def call(record, sample, arena, compiled):
    b, inputs = Builder(arena), {}

    def declare(x):
        inputs[name := f"x{len(inputs)}"] = x
        return b.input(name, requires_grad=x.dtype.kind == "f")

    symbolic = sample.map(declare)
    g = b.build(record.function(*symbolic.args, **symbolic.kwargs))
    if compiled:
        g.compile()(**inputs)
    elif (first := g.forward(**inputs)) is not None:
        g.backward(np.ones_like(first[0] if isinstance(first, tuple) else first))


def check_bad_calls(name, seed, count):
    rng, record, arena = np.random.default_rng(seed), REGISTRY[name], Arena("64MiB", poison=True)
    samples = list(record.samples(rng))
    for _ in range(count):
        with np.errstate(all="ignore"):
            sample = spoilt(samples[rng.integers(len(samples))], rng)
        if name == "broadcast_to" and str(2**31) in repr((sample.args[1:], sample.kwargs)):
            continue  # no mistake: a view needs no arena, and the output would really be 16 GiB
        try:
            with contextlib.suppress(GraphError, ArenaExhausted):
                call(record, sample, arena, compiled=rng.random() < 0.2)
        except Exception as error:
            shown = sample.map(lambda x: f"{x.dtype}{x.shape}")
            error.add_note(f"{name}{shown.args} {shown.kwargs}")
            raise
        assert_clean(arena)
