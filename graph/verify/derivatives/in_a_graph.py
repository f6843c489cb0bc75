"""The part of gradcheck that runs an op as a model would: among other nodes, with only some
gradients wanted, and by its definition."""

from __future__ import annotations

from functools import reduce
from operator import add

import numpy as np

from graph.builder import Builder
from graph.verify.derivatives.function import Function
from graph.verify.derivatives.rewrite import by_definitions
from graph.verify.diff import BITWISE, compare
from graph.verify.engine_under_test import Candidate
from graph.verify.report import Result
from graph.verify.run_sample import Arrays, Trial, gradients, is_float
from graph.verify.tolerances import Limits


def _joint_gradients(
    result: Result,
    b: Builder,
    trial: Trial,
    weights: dict[int, np.ndarray],
    only: str | None = None,
) -> Arrays:
    """The inputs' gradients from all outputs at once. Other nodes share the op's operands and the
    gradients that it is given, and it is a fault if they find those changed."""
    leaves, outputs = trial.values(b, only=only)
    # A sum hands one gradient to both of its terms.
    zeros: Arrays = {f"beside output {i}": np.zeros(weight.shape) for i, weight in weights.items()}
    terms = [
        ((outputs[i] + b.input(name, weight.dtype, requires_grad=True)) * weight).sum()
        for name, (i, weight) in zip(zeros, weights.items())
    ]
    g = b.build(reduce(add, terms), *outputs, *leaves)
    loss, *found = g.forward(**trial.inputs, **zeros)
    grads = gradients(g, loss, np.ones(()))
    for (name, x), after in zip(trial.inputs.items(), found[len(outputs) :]):
        if not compare(after, x.astype(after.dtype), BITWISE).ok:
            result.faults.append(f"{trial.place()}: forward wrote to its operand {name}")
    for name, weight in zip(zeros, weights.values()):
        if not np.array_equal(grads[name], weight):
            result.faults.append(f"{trial.place()}: backward wrote to the gradient it was given")
    return {name: grad for name, grad in grads.items() if name in trial.inputs}


def gradients_in_a_graph(
    result: Result, candidate: Candidate, trial: Trial, weights: dict[int, np.ndarray]
) -> dict[str, Arrays]:
    """Each way's gradients, under its label for messages."""
    found = {
        f"{trial.place()}, in a graph": _joint_gradients(
            result, candidate.builder(), trial, weights
        )
    }
    floats = [name for name, x in trial.inputs.items() if is_float(x)]
    for name in floats if len(floats) > 1 else ():
        place = f"{trial.place()}, when only {name} wants a gradient"
        found[place] = _joint_gradients(result, candidate.builder(), trial, weights, name)
    return found


def check_definitions(
    result: Result, candidate: Candidate, function: Function, limits: Limits, place: str
) -> None:
    """Higher derivatives, and engines that lack a kernel, use an op's definition in its place."""
    if (defined := by_definitions(function.outputs)) is None:
        return
    outputs = Function(candidate.builder(), defined, function.inputs, function.training)()
    for by_definition, fast in zip(outputs, function()):
        diff = compare(by_definition, fast, limits.forward)
        result.add(diff.at(f"{place}, definition against forward"))
