"""The registry is whole, and so is each record. The harnesses of graph.verify run the records."""

from dataclasses import replace

import numpy as np
import pytest
from support.models import builder

from graph import Parameter, ops
from graph.core.registry import REGISTRY, Sample
from graph.verify.run_sample import as_tuple, is_float, trials, upstream
from graph.verify.tolerances import check_limits

BROADCASTING = """add subtract multiply divide remainder power hypot arctan2 maximum minimum clip
    where equal not_equal less less_equal greater greater_equal matmul"""
ACCUMULATING = """matmul linear softmax log_softmax logsumexp selected_log_prob layer_norm rms_norm
    group_norm sum mean var hadamard mse_loss binary_cross_entropy_with_logits"""
OTHERS = """negative abs reciprocal sqrt rsqrt cbrt exp exp2 expm1 log log2 log10 log1p erf sin cos
    tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh leaky_relu silu softplus astype
    min max rotary_embedding concatenate stack split take_along_axis broadcast_to"""


def lacks(record):
    found = [
        field for field in ("function", "samples", "twin") if not callable(getattr(record, field))
    ]
    if found:
        return found
    check_limits(record)
    shapes = []
    for trial in trials(record, "float64", 0):
        outputs = trial.build(builder("numpy")).forward(**trial.inputs)
        shapes += [x.shape for x in (*trial.inputs.values(), *outputs)]
    if not any(0 in shape for shape in shapes):
        found.append("an empty sample")
    if not any(n > 1 and n % 2 for shape in shapes for n in shape):
        found.append("an odd size")
    if record.name in BROADCASTING.split() and not any(
        len({x.shape for x in trial.inputs.values()}) > 1 for trial in trials(record, "float64", 0)
    ):
        found.append("a sample that broadcasts")
    return found


def test_every_promised_op_exists():
    assert set(f"{BROADCASTING} {ACCUMULATING} {OTHERS}".split()) <= set(REGISTRY)
    assert {REGISTRY[name].tolerance for name in ACCUMULATING.split()} == {"accumulating"}


def test_every_public_op_has_a_record():
    public = {name: op for name, op in vars(ops).items() if callable(op)}
    del public["grad"]  # it transforms other ops, and gradcheck runs it on every record
    operators = {"slice", "and", "or", "xor", "not"}  # written as x[...], &, |, ^ and ~
    unnamed = operators | {"lstm", "gru"}  # these two are behind layers of nn
    assert public == {name: it.function for name, it in REGISTRY.items() if name not in unnamed}


def test_no_record_lacks_anything():
    assert {name: found for name, it in REGISTRY.items() if (found := lacks(it))} == {}


def test_what_a_record_lacks_is_found():
    add = REGISTRY["add"]
    assert lacks(replace(add, twin=None)) == ["twin"]
    square = replace(add, samples=lambda rng: [Sample(np.ones(4), np.ones(4))])
    assert lacks(square) == ["an empty sample", "an odd size", "a sample that broadcasts"]
    with pytest.raises(ValueError, match="cannot override 'atol'"):
        lacks(replace(add, overrides={"float32": {"atol": 1}}))


def outputs_and_gradients(trial, compiled):
    """The float operands are parameters, since a compiled step gives no other gradients."""
    b, others = builder(), {k: x for k, x in trial.inputs.items() if not is_float(x)}
    call = trial.call_with(
        [b.input(k) if k in others else Parameter(x) for k, x in trial.inputs.items()]
    )
    outputs = as_tuple(trial.record.function(*call.args, **call.kwargs))
    first = as_tuple(builder().build(outputs).forward(**others))[0]
    loss = (outputs[0] * upstream(first.shape, 0).astype("float32")).sum()
    g = b.build(loss, *outputs)
    if compiled:
        found = g.compile(backward=True)(**others)
    else:
        found = g.forward(**others)
        g.backward()
    return [x.tobytes() for x in (*found, *(p.grad for p in g.parameters())) if x is not None]


@pytest.mark.parametrize("name", sorted(REGISTRY))
def test_compiling_changes_no_bit(name):
    for trial in trials(REGISTRY[name], "float32", 0):
        assert outputs_and_gradients(trial, True) == outputs_and_gradients(trial, False)
