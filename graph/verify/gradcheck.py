"""gradcheck: backward and second derivatives against central differences, in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from arena import devices
from graph.core.node import NoVjpError
from graph.core.registry import Record
from graph.engines.dtypes import kind_of
from graph.executor import Graph
from graph.verify.derivatives.function import STEP, Function, difference
from graph.verify.derivatives.in_a_graph import check_definitions, gradients_in_a_graph
from graph.verify.derivatives.narrow import check_narrow_gradients
from graph.verify.derivatives.rewrite import in_dtype, with_stop_gradients_frozen
from graph.verify.derivatives.second_order import SecondDerivatives
from graph.verify.diff import Diff, compare, merge
from graph.verify.engine_under_test import (
    ArenaChoice,
    Candidate,
    EngineChoice,
    check_float,
    widest_float,
)
from graph.verify.op_under_test import OpSelection, records
from graph.verify.provenance import Profile, find_profile
from graph.verify.report import PASSED, Report, Result, add_note
from graph.verify.run_sample import LAYOUTS, Trial, is_float, note_limits, trials, upstream
from graph.verify.tolerances import FINITE_DIFFERENCES, Tolerance, limits, limits_of

MAX_ELEMENTS = 256
"""A larger tensor has this many elements checked one by one, and is then checked as a whole along
`DIRECTIONS` random directions."""
DIRECTIONS = 8
FEW_ELEMENTS = 8
"""Replaces `MAX_ELEMENTS` when the float64 backward is only the reference for a narrower one."""
RESOLUTION = 100
"""Some gradient must be this many times the absolute tolerance, or a wrong one would pass."""


class _CentralDifferences:
    """Central differences of a weighted sum of outputs, along some directions from one tensor."""

    def __init__(
        self,
        move: Callable[[np.ndarray], Sequence[np.ndarray]],
        point: np.ndarray,
        weights: dict[int, np.ndarray],
        rng: np.random.Generator,
        most: int,
    ) -> None:
        self._move, self._point, self._weights = move, point, weights
        self._elements, self._directions = np.arange(point.size), np.empty((0, point.size))
        if point.size > most:
            self._elements = np.sort(rng.choice(point.size, most, replace=False))
            self._directions = rng.choice([-1.0, 1.0], (DIRECTIONS, point.size)) / point.size**0.5
        self.alone = np.array([self._along_element(index) for index in self._elements.tolist()])
        differences = [self._difference(STEP * direction) for direction in self._directions]
        self.together = np.array(differences) / (2 * STEP)

    def _along_element(self, index: int) -> float:
        x, offset = self._point.flat[index], np.zeros(self._point.size)
        offset[index] = step = max(STEP, 1e-9 * abs(x)) if np.isfinite(x) else STEP
        return self._difference(offset) / ((x + step) - (x - step) if np.isfinite(x) else 2 * step)

    def _difference(self, offset: np.ndarray) -> float:
        offset = offset.reshape(self._point.shape)
        high, low = self._move(self._point + offset), self._move(self._point - offset)
        return float(sum(np.vdot(w, difference(high[i], low[i])) for i, w in self._weights.items()))

    def check(self, result: Result, name: str, grad: np.ndarray, limit: Tolerance, at: str) -> None:
        # Elements that were not checked keep the analytic value, so a failure has its true index.
        expected = np.array(grad, order="C")
        expected.reshape(-1)[self._elements] = self.alone
        result.add(compare(grad, expected, limit, equal_nan=False).at(at), name)
        along = compare(self._directions @ np.ravel(grad), self.together, limit, equal_nan=False)
        result.add(along.at(f"{at}, along random directions"), name)


def _check(
    result: Result,
    candidate: Candidate,
    variants: dict[str, Function],
    limit: Tolerance,
    trial: Trial | None = None,
    elements: int | None = None,
) -> float:
    """`variants` holds one function in several layouts, each under its label for messages. With
    its `trial`, it is checked to the second order. Returns the size of the largest gradient."""
    place, function = next(iter(variants.items()))
    outputs = function.run_twice(result, place)
    floats = [index for index, output in enumerate(outputs) if is_float(output)]
    weights = {i: upstream(outputs[i].shape, candidate.seed, i) for i in floats}
    if not weights or not function.variables():
        return 0
    if any(outputs[i].dtype != np.float64 for i in floats):
        result.faults.append(f"{place}: float64 inputs gave a float32 output, which is too coarse")
        return 0

    frozen = with_stop_gradients_frozen(function.outputs, function.evaluate)
    if any(it is not output for it, output in zip(frozen, function.outputs)):
        add_note(result, "what passes through stop_gradient was held constant")
    smooth = Function(candidate.builder(), frozen, function.inputs, function.training)
    rng = np.random.default_rng(candidate.seed)
    analytic = {at: variant.backward(weights) for at, variant in variants.items()}
    if trial:
        analytic |= gradients_in_a_graph(result, candidate, trial, weights)
    largest = 0.0
    for name, point in function.variables().items():
        numeric = _CentralDifferences(
            partial(smooth.moved, name), point, weights, rng, elements or MAX_ELEMENTS
        )
        largest = max(largest, np.abs(numeric.alone).max(initial=0))
        for at, grads in analytic.items():
            if at in variants or name in grads:
                numeric.check(result, name, grads[name], limit, at)
    if trial:
        try:
            nested = SecondDerivatives(candidate.builder(), function, weights, candidate.seed)
        except NoVjpError as error:
            reason = str(error) if error.__cause__ else "a custom node has no vjp"
            add_note(result, f"no second derivative: {reason}")
            return largest
        for name, diff in nested.against_backward(analytic[place], limit).items():
            result.add(diff.at(f"{place}, ops.grad against backward"), name)
        found = result.second_derivatives
        for name, diff in nested.against_differences(smooth, limit).items():
            found[name] = merge([found.get(name, Diff()), diff.at(place)])
    return largest


def _copy_of(candidate: Candidate, g: Graph, given: dict[str, Any]) -> Function:
    """The graph and its inputs, copied to the candidate's engine and dtype."""
    inputs, floats = {}, np.dtype(candidate.dtype)
    arrays, shapes = g.feeds.bind(g.engine, (), given)
    for name, array, (_, dtype) in zip(g.feeds.names, arrays, shapes.specs):
        inputs[name] = devices.to_host(array).astype(floats if kind_of(dtype) == "f" else dtype)
    return Function(candidate.builder(), in_dtype(g, inputs, floats), inputs, g.training)


def _in_each_layout(
    candidate: Candidate, trial: Trial, layouts: Sequence[str] = LAYOUTS
) -> dict[str, Function]:
    graphs = {it: trial.build(candidate.builder(), it, output=None) for it in layouts}
    return {trial.place(it): _copy_of(candidate, g, trial.inputs) for it, g in graphs.items()}


def _check_narrow(
    result: Result,
    candidate: Candidate,
    variants: dict[str, Function],
    limit: Tolerance,
    trial: Trial | None = None,
) -> None:
    first = next(iter(variants.values()))
    wide = _copy_of(candidate.unobserved("float64"), first.graph, first.inputs)
    check_narrow_gradients(result, candidate, variants, wide, limit, trial)


def _check_record(candidate: Candidate, record: Record, result: Result) -> None:
    narrow = candidate.dtype != "float64"
    limit, expected, largest = limits_of(record, FINITE_DIFFERENCES).gradient, False, 0.0
    for trial in trials(record, "float64", candidate.seed):
        note_limits(result, trial, FINITE_DIFFERENCES)
        if narrow:
            wide = candidate.unobserved("float64")
            (function,) = _in_each_layout(wide, trial, LAYOUTS[:1]).values()
            variants = {f"{trial.place()}, in float64": function}
            found = _check(result, wide, variants, limit, elements=FEW_ELEMENTS)
        else:
            variants = _in_each_layout(candidate, trial)
            function = variants[trial.place()]
            found = _check(result, candidate, variants, limit, trial)
            check_definitions(result, candidate, function, trial.limits, trial.place())
        largest, expected = max(largest, found), expected or function.expects_a_gradient()
    for trial in trials(record, candidate.dtype, candidate.seed) if narrow else ():
        note_limits(result, trial, candidate.dtype)
        variants = _in_each_layout(candidate, trial)
        _check_narrow(result, candidate, variants, trial.limits.gradient, trial)
    if expected:
        _require_a_gradient(result, largest, limit)
    elif not result.gradients:
        add_note(result, "no gradient: only checked to be repeatable")
    elif not largest:
        add_note(result, "every gradient was zero")


def _require_a_gradient(result: Result, largest: float, limit: Tolerance) -> None:
    if result.status != PASSED:
        return
    if not any(diff.compared for diff in result.gradients.values()):
        result.faults.append("no gradient was checked: that needs an array of floats, in and out")
    elif not largest:
        add_note(result, "every gradient was zero")
    elif largest < RESOLUTION * limit.atol:
        result.faults.append(
            f"the largest gradient is {largest:.2g}, too near the tolerance of {limit.atol:.2g} to "
            "show a fault: scale the function or its inputs"
        )


def _gradcheck_ops(
    ops: OpSelection,
    *,
    engine: EngineChoice = "native",
    dtype: str | None = None,
    profile: str | Profile | None = None,
    arena: ArenaChoice = None,
    seed: int = 0,
) -> Report:
    chosen = records(ops)  # first, since a user's module may declare the profile
    if dtype is None:
        narrow = profile and find_profile(profile).dtype == "bfloat16"
        dtype = "bfloat16" if narrow else widest_float(engine).name
    check_float(dtype)
    candidate = Candidate(engine, dtype, arena=arena, seed=seed, profile=profile)
    checks = [(record.name, partial(_check_record, candidate, record)) for record in chosen]
    return candidate.run("gradcheck", checks)


def _gradcheck_graph(g: Graph, inputs: dict[str, Any]) -> Report:
    widest = g.engine.widest_float.name
    dtype = widest if "dtype" in g.feeds.declared else inputs.pop("dtype", widest)
    check_float(dtype)
    g.feeds.bind(g.engine, (), inputs)  # so that bad inputs raise, instead of failing the check
    candidate = Candidate(type(g.engine), dtype, arena=g.arena, seed=int(g.rng.read()[0]))

    def check(result: Result) -> None:
        limit = limits(FINITE_DIFFERENCES, "model").gradient
        # A step in every variable at once would cross some of a model's many kinks.
        wide = candidate if dtype == "float64" else candidate.unobserved("float64")
        largest = _check(result, wide, {"graph": _copy_of(wide, g, inputs)}, limit)
        if wide is not candidate:
            variants = {f"graph in {dtype}": _copy_of(candidate, g, inputs)}
            _check_narrow(result, candidate, variants, limits(dtype, "model").gradient)
        _require_a_gradient(result, largest, limit)

    return candidate.run("gradcheck", [("graph", check)])


def gradcheck(target: Graph | OpSelection = None, /, **given: Any) -> Report:
    """Backward and second derivatives against central differences, in float64.

    `gradcheck(g, **inputs)` checks every float input and trainable parameter of a graph, through
    all its outputs, on a float64 copy. `gradcheck(ops, engine=, profile=, arena=, seed=)` checks
    the samples of records, to the second order: by default, those of the whole registry.
    With a `dtype` of "float32" or "bfloat16", either checks first derivatives, and then holds the
    backward in that dtype to the float64 one. An engine with no float64 is checked so by default,
    and the native engine gives its float64 results.

    Each element is moved by 1e-6 each way, with the same dropout masks in every pass. In a tensor
    of more than 256 elements, 256 are checked one by one, and then the whole along 8 random
    directions. The check fails if every gradient is too small to show a fault.

    An op also runs with all its outputs at once, and with each input alone wanting a gradient. It
    must not write to its operands or to the gradient that it is given, and must agree with its
    definition. A custom node with no `vjp` has no second derivative, and its result says so. For a
    kernel of your own that has no float64, use `oracle`.
    """
    if isinstance(target, Graph):
        return _gradcheck_graph(target, given)
    return _gradcheck_ops(target, **given)
