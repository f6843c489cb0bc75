"""Each op's fast path against its definition in primitives, forward and backward."""

from itertools import product

import numpy as np
import pytest
from support.models import builder
from support.primitives import PrimitiveEngine, definitions_in

from graph import GraphError, Parameter, ops, optim
from graph.core.definition import ByDefinition, Composite
from graph.core.leaves import apply
from graph.core.registry import REGISTRY
from graph.engines.kernels import KERNELS
from graph.engines.native import NativeEngine
from graph.engines.update_definitions import DEFINITIONS
from graph.verify.run_sample import as_tuple, gradients, is_float, trials, upstream
from graph.verify.tolerances import limits_of

NAN, INF = np.nan, np.inf
# The kernels that belong to no op. An optimizer's is defined by its `update`.
NO_OPS = {*DEFINITIONS, optim.SGD.kernel, optim.AdamW.kernel}
NO_OPS |= {"sum_row_squares"}  # elsewhere, sum_squares reads a dense copy
NO_OPS |= {"matmul_accumulate"}  # elsewhere, a head is not tiled


def fast_paths(record):
    """The ops behind a record's samples that have both a definition and a fast path."""
    found = []
    for trial in trials(record, "float64", 0):
        call = trial.call_with([*map(builder().input, trial.inputs)])
        pending = [*as_tuple(record.function(*call.args, **call.kwargs))]
        for value in pending:
            pending += value.inputs
            found += [value.op] * isinstance(value.op, Composite)
    return found


COMPOSITES = {name: found for name, record in REGISTRY.items() if (found := fast_paths(record))}
USERS = {kernel: [] for kernel, it in KERNELS.items() if not it.primitive}
for _name, _found in COMPOSITES.items():
    for _kernel in {kernel for op in _found for kernel in op.kernels}:
        USERS[_kernel].append(_name)


def results(g, inputs):
    y = as_tuple(g.forward(**inputs))[0]
    g.arena.reset(retain=True)
    return {"y": y, **gradients(g, y, upstream(y.shape, 0))}


def both_ways(build, inputs, engine="native"):
    """The output and gradients by the fast paths, and then by the definitions."""
    fast = results(build(builder(engine)), inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Composite, "implementation", lambda op, ctx: ByDefinition(op))
        defined = results(build(builder()), inputs)
    assert fast.keys() == defined.keys()
    return [(name, fast[name], defined[name]) for name in fast]


def hold_against_definition(name, engine="native"):
    limits = limits_of(REGISTRY[name], "float64")
    for trial in trials(REGISTRY[name], "float64", 0):
        for what, fast, defined in both_ways(trial.build, trial.inputs, engine):
            atol, rtol = limits.forward if what == "y" else limits.gradient
            place = f"{trial.place()}, {what}"
            np.testing.assert_allclose(fast, defined, rtol, atol, False, place, strict=True)


@pytest.mark.parametrize("name", sorted(COMPOSITES))
def test_a_fast_path_matches_its_definition(name):
    hold_against_definition(name)


def test_every_fused_kernel_has_a_definition():
    assert {kernel for kernel, users in USERS.items() if not users} == NO_OPS


@pytest.mark.parametrize("kernel", sorted(USERS.keys() - NO_OPS))
def test_a_slightly_wrong_kernel_is_found(kernel):
    class Right(PrimitiveEngine):
        factor = 1

        def supports(self, name, dtype):
            return True

        def launch(self, name, outs, ins, params):
            self.native.launch(name, outs, ins, params)
            for out in outs:
                if name == kernel and out is not None and is_float(out):
                    self.memory.view(out)[...] *= self.factor

    class Wrong(Right):
        factor = 1 + 1e-7

    for name in USERS[kernel]:
        hold_against_definition(name, Right)
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            hold_against_definition(name, Wrong)


def assert_same_either_way(function, *arrays):
    inputs = {f"x{i}": np.asarray(x) for i, x in enumerate(arrays)}

    def build(b):
        return b.build(function(*[b.input(k, x.dtype, is_float(x)) for k, x in inputs.items()]))

    for what, fast, defined in both_ways(build, inputs):
        np.testing.assert_allclose(fast, defined, 1e-10, 1e-12, err_msg=what, strict=True)


@pytest.mark.parametrize("special", [NAN, INF, -INF])
@pytest.mark.parametrize("operand", range(3))
def test_attention_keeps_a_bad_number_from_what_masks_it(special, operand):
    qkv = np.random.default_rng(0).normal(size=(3, 2, 5, 4))
    mask = np.ones((2, 1, 5, 5), bool)
    mask[0, :, 2, :] = mask[0, :, :, 2] = False
    qkv[operand, :, 2, 1] = special  # It is masked in the first sequence, and seen in the second.
    assert_same_either_way(lambda q, k, v: ops.attention(q, k, v, 2, True, mask), *qkv)


ROWS = [[-INF, -INF, -INF], [-INF, 1, 2], [NAN, 0, 1], [1e4, -1e4, 0], [INF, 0, 1]]
IMAGE = np.reshape([1, 1, NAN, 2, 0, 1, 3, NAN, -INF, -INF, 5, 5, -INF, -INF, 4, INF], (1, 4, 4))
SPECIAL_CASES = {
    "softmax": (ops.softmax, ROWS),
    "log_softmax": (ops.log_softmax, ROWS),
    "logsumexp": (lambda x: ops.logsumexp(x, 1), ROWS),
    "logsumexp of nothing": (lambda x: ops.logsumexp(x, 1), np.ones((2, 0))),
    "ignored rows": (ops.cross_entropy, ROWS, [-100, 1, -100, 1, -100]),
    "no classes": (ops.cross_entropy, np.ones((2, 0)), [-100, -100]),
    "no keys": (
        lambda q, k: ops.attention(q, k, k, 1, True),
        np.ones((1, 2, 3)),
        np.ones((1, 0, 3)),
    ),
    "ties and NaN in a window": (lambda x: ops.max_pool2d(x, 2), IMAGE),
    "-inf beside padding": (lambda x: ops.max_pool2d(x, 2, 1, 1), IMAGE),
    "a window of padding": (lambda x: ops.max_pool2d(x, 2, 1, 1, 2), np.ones((1, 1, 1))),
    "NaN in one adaptive window": (lambda x: ops.adaptive_avg_pool2d(x, 3), IMAGE),
    "dropped NaN": (ops.dropout, np.full(20, NAN)),
}


@pytest.mark.parametrize("name", SPECIAL_CASES)
def test_special_values_and_empty_axes(name):
    assert_same_either_way(*SPECIAL_CASES[name])


def test_adaptive_windows_of_every_size():
    for height, windows in product(range(1, 10), range(1, 8)):
        x = np.random.default_rng(0).normal(size=(1, height, 1))
        assert_same_either_way(lambda x, n=windows: ops.adaptive_avg_pool2d(x, (n, 1)), x)


def test_only_the_missing_kernel_and_dtype_fall_back_and_the_profile_says_so():
    class Lacking(NativeEngine):
        def supports(self, kernel, dtype):
            return (kernel, dtype) != ("norm_grad", np.float64)

    for dtype, expected in (("float32", set()), ("float64", {"layer_norm"})):
        b, weight = builder(Lacking), Parameter(np.ones(5, dtype))
        g = b.build(ops.logsumexp(ops.layer_norm(b.input("x"), weight)))
        step, x = g.compile(backward=True), np.eye(3, 5, dtype=dtype)
        profile = step.profile(x)
        kernels = {row.kernel for row in profile.rows}
        assert {"softmax", "softmax_grad"} <= kernels
        assert ("norm" in kernels) == ("norm_grad" in kernels) == (not expected)
        for phase in ("forward", "backward"):
            assert definitions_in(row for row in profile.rows if row.phase == phase) == expected
        assert ("layer_norm" in str(profile)) == bool(expected)


@pytest.mark.parametrize(
    ("define", "words"),
    [
        (lambda x: x.sum(), r"twice#0: the definition of twice gives .*shape=\(\)"),
        (lambda x: x * np.full(3, 2.0), "twice#0: a definition may use only its operands"),
    ],
)
def test_a_faulty_definition_is_named(define, words):
    class Twice(Composite):
        name = "twice"

        def infer(self, x):
            return x.spec

        def define(self, ctx, x):
            return define(x)

    b = builder()
    with pytest.raises(GraphError, match=words):
        b.build(apply(Twice(), b.input("x"))).forward(np.ones(3))
