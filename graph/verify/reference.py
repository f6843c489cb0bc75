"""The float64 results that ulp and invariance measure a record's accuracy against."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from graph.builder import Builder
from graph.core.registry import Record
from graph.engines.numpy import NumpyEngine
from graph.verify.engine_under_test import Candidate, engine_class
from graph.verify.op_under_test import has_twin, is_built_in
from graph.verify.report import Result, add_note
from graph.verify.run_sample import Trial, gradients, is_float, upstream
from graph.verify.twin import Twin, check_independent, note_parameters

Results = dict[tuple[int, str | None], np.ndarray]
"""By an output's number: that output under None, and its gradients under their inputs' names."""


def both_passes(builder: Callable[[], Builder], trial: Trial, seed: int) -> Results:
    results: Results = {}
    index, count = 0, 1
    while index < count:
        g = trial.build(builder(), output=index)
        output, count = g.forward(**trial.inputs)[0], len(g.outputs) - 1
        grads = gradients(g, output, trial.upstream(output.shape, seed, index))
        results[index, None] = output
        results.update({(index, name): grad for name, grad in grads.items()})
        index += 1
    return results


def other_engine(candidate: Candidate) -> str:
    """One that shares no kernel with the candidate."""
    return "native" if issubclass(engine_class(candidate.engine), NumpyEngine) else "numpy"


class Reference:
    """A user's record is held to its twin. Any other is held to another engine, which is no
    independent check of a custom node: its result then says so, or fails."""

    def __init__(
        self, candidate: Candidate, record: Record, known: dict[int, Results] | None = None
    ) -> None:
        """`known` keeps each sample's results, for other candidates of this engine and dtype."""
        self._candidate, self._known = candidate, {} if known is None else known
        self._twin = not is_built_in(record) and has_twin(record) and bool(find_spec("torch"))
        self._mask_seed = 0 if self._twin else candidate.seed  # a random op's twin uses seed 0

    def exact(self, trial: Trial) -> Results:
        wide, seed = trial.widened(), self._candidate.seed
        if not self._twin:
            engine = other_engine(self._candidate)
            return both_passes(lambda: Builder(engine=engine, seed=self._mask_seed), wide, seed)
        twin = Twin(wide)
        results: Results = {}
        for index, output in enumerate(twin.outputs):
            grads = twin.gradients(index, trial.upstream(output.shape, seed, index))
            results[index, None] = output
            results.update({(index, name): grad for name, grad in grads.items()})
        return results

    def run_candidate(self, trial: Trial) -> Results:
        candidate = self._candidate
        return both_passes(lambda: candidate.builder(self._mask_seed), trial, candidate.seed)

    def expected(self, trial: Trial, got: Results, result: Result) -> Results:
        """`exact`, once it is known to be a fair match for `got`. The result notes its limits."""
        if trial.number not in self._known:
            self._known[trial.number] = self.exact(trial)
        exact, keys = self._known[trial.number], [*got]
        if self._twin:
            check_independent(trial)
            note_parameters(result, trial, [name for _, name in got if name])
            keys = [key for key in got if key[1] in (None, *trial.inputs)]
        elif trial.nodes:
            self._check_own_precision(trial, result, exact)
        if set(keys) != set(exact):
            raise ValueError(
                f"{trial.place()}: it has the outputs and gradients {keys}, "
                f"but its reference has {[*exact]}"
            )
        return exact

    def _check_own_precision(self, trial: Trial, result: Result, exact: Results) -> None:
        lack = "no PyTorch" if has_twin(trial.record) else "no twin"
        add_note(result, f"{lack}: only its rounding is measured, against its own float64 run")
        if self._candidate.dtype == "float64":
            raise ValueError(f"with {lack}, in float64 a node would be compared with itself")
        # A change too small for float32 must reach each output that has a gradient. The signs are
        # random, or a function such as a quotient would rightly stay as it is.
        wide, seed = trial.widened().inputs, self._candidate.seed
        offsets = {
            name: np.nan_to_num(x, posinf=0, neginf=0) * 2.0**-30 * upstream(x.shape, seed, 2, i)
            for i, (name, x) in enumerate(wide.items())
            if is_float(x)
        }
        shifted = {name: np.asarray(wide[name] + offset) for name, offset in offsets.items()}
        moved = self.exact(replace(trial, inputs=wide | shifted))
        for (index, name), grad in exact.items():
            output = exact[index, None]
            change = abs(np.vdot(grad, offsets[name])) if name in offsets else 0
            if change > 1e-13 * np.abs(output).sum() and np.array_equal(moved[index, None], output):
                raise ValueError(
                    f"{trial.place()}: its float64 run is no more precise than float32, so "
                    f"with {lack} it would be compared with itself"
                )
