"""The part of gradcheck that runs backward in float32 or bfloat16.

No step is both small enough for a difference and large enough for these, and rounding moves
samples onto ties and kinks. So differences check the float64 backward, and that backward, on the
rounded numbers, checks the narrower one.
"""

from __future__ import annotations

import numpy as np

from graph.core.leaves import Input
from graph.core.node import NoVjpError
from graph.ops.grad import grad
from graph.verify.derivatives.function import Function
from graph.verify.derivatives.in_a_graph import gradients_in_a_graph
from graph.verify.engine_under_test import Candidate
from graph.verify.report import Result, add_note
from graph.verify.run_sample import Arrays, Trial, add_gradients, is_float, upstream
from graph.verify.tolerances import Tolerance


def _by_ops_grad(candidate: Candidate, function: Function, index: int, seed: np.ndarray) -> Arrays:
    leaves, name = function.leaves(), "the seed"
    first_order = grad(function.outputs[index], [*leaves.values()], Input(name, seed.dtype))
    # The function's own outputs keep every random node in the graph, and so keep its masks.
    outputs, inputs = [*first_order, *function.outputs], function.inputs | {name: seed}
    return dict(zip(leaves, Function(candidate.builder(), outputs, inputs, function.training)()))


def check_narrow_gradients(
    result: Result,
    candidate: Candidate,
    variants: dict[str, Function],
    wide: Function,
    limit: Tolerance,
    trial: Trial | None = None,
) -> None:
    """`variants` holds one function in several layouts, each under its label for messages, and
    `wide` is its float64 copy. With its `trial`, it also runs in a graph and by `ops.grad`."""
    place, function = next(iter(variants.items()))
    outputs = function.run_twice(result, place)
    widest = function.graph.engine.widest_float  # which a cast may exceed, but no input
    weights = {
        i: upstream(output.shape, candidate.seed, i, dtype=candidate.dtype).astype(
            min(output.dtype, widest, key=lambda dtype: dtype.itemsize)
        )
        for i, output in enumerate(outputs)
        if is_float(output)
    }
    if not weights or not function.variables():
        return
    for index, weight in weights.items():
        want = wide.backward({index: weight})
        found = {at: variant.backward({index: weight}) for at, variant in variants.items()}
        if trial:
            try:
                found[f"{place}, ops.grad"] = _by_ops_grad(candidate, function, index, weight)
            except NoVjpError:
                add_note(result, "ops.grad was not checked: a custom node has no vjp")
        for at, grads in found.items():
            add_gradients(result, grads, want, limit, f"{at}, output {index}" if index else at)
    if trial:
        want = wide.backward(weights)
        for at, grads in gradients_in_a_graph(result, candidate, trial, weights).items():
            add_gradients(result, grads, {name: want[name] for name in grads}, limit, at)
