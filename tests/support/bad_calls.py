"""Calls every op with its samples spoilt. It must work, or raise a GraphError that names the op and
what was wrong."""

import inspect
import re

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
    """The sample with one or two arguments changed, and those arguments by position or keyword."""
    arguments, changed = dict(enumerate(sample.args)) | sample.kwargs, {}
    for _ in range(rng.integers(1, 3)):
        key = list(arguments)[rng.integers(len(arguments))]
        if isinstance(arguments[key], np.ndarray) and rng.random() < 0.75:
            arguments[key] = spoilt_array(arguments[key], rng)
        else:
            arguments[key] = JUNK[rng.integers(len(JUNK))]
        changed[key] = arguments[key]
    args = [arguments.pop(position) for position in range(len(sample.args))]
    return Sample(*args, **arguments), changed


def clues(value):
    """The words by which a message can point at an argument."""
    array = np.asarray(value)
    yield from (str(array.shape), str(array.dtype))
    yield from (f"axis of size {size}" for size in array.shape)
    if not isinstance(value, np.ndarray):  # as an operand it would be a constant, of any dtype
        yield from (str(value), repr(value), type(value).__name__, "float32", "int64")
    if isinstance(value, str | tuple | list):
        yield from ("()", *map(repr, value))


def check_message(message, record, sample, changed):
    """It starts with the op, and points at a changed argument or at what that one clashes with."""
    op, _, cause = message.partition("\n")[0].partition(": ")  # without the line that made it
    assert re.fullmatch(rf"{record.name}(#\d+)?", op), f"it does not name the op: {message}"
    names = list(inspect.signature(record.function).parameters)
    words = {"past the limit"}  # a result that is too large has no single argument to blame
    for key, value in changed.items():
        name = key if isinstance(key, str) else names[min(key, len(names) - 1)]
        words |= {*clues(value), *(part for part in (name, *name.split("_")) if len(part) > 1)}
    for name, value in (*zip(names, sample.args), *sample.kwargs.items()):
        if isinstance(value, np.ndarray):
            indices = value.flat if value.dtype.kind == "i" else ()
            words |= {str(value.shape), *(f"{index} is out of range" for index in indices)}
        else:
            listed = re.findall(r"-?\d+", str(value)) if name == "index" else ()
            words |= {f"index {index} is out of range" for index in listed}
            words.add(f"{name} {value} is out of range")
            words.add(str(value) if isinstance(value, tuple) else f"{name}={value}")
    pattern = rf"(?<![\w.])({'|'.join(map(re.escape, words))})(?!\w)"
    assert re.search(pattern, cause), f"it does not name the cause: {message}"


def call(record, sample, arena, compiled):
    b, inputs = Builder(arena), {}

    def declare(x):
        inputs[name := f"x{len(inputs)}"] = x
        return b.input(name, requires_grad=x.dtype.kind == "f")

    symbolic = sample.map(declare)
    g = b.build(record.function(*symbolic.args, **symbolic.kwargs))
    outputs = (g.compile() if compiled else g.forward)(**inputs)
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    if not compiled and first.dtype.kind == "f":
        g.backward(np.ones_like(first))


def check_call(record, sample, changed, arena, compiled):
    try:
        call(record, sample, arena, compiled)
    except GraphError as error:
        check_message(str(error), record, sample, changed)
    except ArenaExhausted as error:
        assert "capacity 64.0 MiB" in str(error)


def check_bad_calls(name, seed, count):
    rng, record, arena = np.random.default_rng(seed), REGISTRY[name], Arena("64MiB", poison=True)
    samples = list(record.samples(rng))
    for _ in range(count):
        with np.errstate(all="ignore"):
            sample, changed = spoilt(samples[rng.integers(len(samples))], rng)
        if name == "broadcast_to" and str(2**31) in repr((sample.args[1:], sample.kwargs)):
            continue  # no mistake: a view needs no arena, and the output would really be 16 GiB
        try:
            check_call(record, sample, changed, arena, compiled=rng.random() < 0.2)
        except Exception as error:
            shown = sample.map(lambda x: f"{x.dtype}{x.shape}")
            error.add_note(f"{name}{shown.args} {shown.kwargs}")
            raise
        assert_clean(arena)
