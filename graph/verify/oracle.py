"""oracle: every op against the same function in PyTorch (its `twin`), forward and backward."""

from __future__ import annotations

from functools import partial

import numpy as np

from graph.core.registry import Record
from graph.verify.diff import compare
from graph.verify.engine_under_test import ArenaChoice, Candidate, EngineChoice, chosen_dtypes
from graph.verify.op_under_test import OpSelection, records
from graph.verify.provenance import Profile
from graph.verify.report import Reports, Result, add_note
from graph.verify.run_sample import (
    LAYOUTS,
    Trial,
    add_gradients,
    gradients,
    note_limits,
    trials,
)
from graph.verify.twin import Twin, check_independent, note_parameters


def _check_trial(candidate: Candidate, trial: Trial, result: Result) -> None:
    limits = trial.limits
    # PyTorch gives the dtypes at the run's precision, and the values in float64, so that its own
    # rounding takes none of the tolerance.
    twin = Twin(trial)
    dtypes = [output.dtype for output in twin.outputs]
    if candidate.dtype != "float64":
        twin = Twin(trial.widened())
    for index, want in enumerate(twin.outputs):
        seed = trial.upstream(want.shape, candidate.seed, index)
        want_grads = twin.gradients(index, seed)
        for layout in LAYOUTS:
            place = trial.place(layout, index)
            b = candidate.builder(seed=0)  # a random op's twin uses seed 0
            g = trial.build(b, layout, index)
            got, *outputs = g.forward(**trial.inputs)
            result.add(compare(got, want, limits.forward).at(place))
            if (ours := [out.dtype for out in outputs]) != dtypes:
                result.faults.append(f"{place}: it gives {ours}, and the twin {dtypes}")
            if result.faults or got.shape != seed.shape:
                return g.release_saved()
            grads = gradients(g, got, seed)
            note_parameters(result, trial, grads)
            grads = {name: grad for name, grad in grads.items() if name in trial.inputs}
            add_gradients(result, grads, want_grads, limits.gradient, place)


def _in_the_domain(trial: Trial) -> bool:
    try:
        return all(np.isfinite(output).all() for output in Twin(trial.widened()).outputs)
    except Exception:
        return False


def _check(candidate: Candidate, record: Record, result: Result) -> None:
    if record.differs:
        add_note(result, f"differs on purpose: {record.differs}")
    for trial in trials(record, candidate.dtype, candidate.seed):
        note_limits(result, trial, candidate.dtype)
        check_independent(trial)
        _check_trial(candidate, trial, result)
        if not trial.built_in and _in_the_domain(other := trial.with_other_numbers()):
            _check_trial(candidate, other, result)


def oracle(
    ops: OpSelection = None,
    *,
    engine: EngineChoice = "native",
    dtype: str | None = None,
    profile: str | Profile | None = None,
    arena: ArenaChoice = None,
    seed: int = 0,
) -> Reports:
    """Forward and backward against PyTorch.

    There is one report for each dtype: by default, float32 and float64. Without PyTorch it fails.
    The twin runs at the report's precision for the expected dtypes, and in float64 for the expected
    values. Where an op differs from PyTorch on purpose, its result has a note that says how.
    """
    chosen, reports = records(ops), Reports()
    for name in chosen_dtypes(dtype, profile, ("float32", "float64")):
        candidate = Candidate(engine, name, arena=arena, seed=seed, profile=profile)
        try:
            import torch  # noqa: F401
        except ImportError as error:
            missing = f"the oracle needs PyTorch: pip install 'pinarena[torch]' ({error})"
            reports.append(candidate.report("oracle", [Result("torch", error=missing)]))
            continue
        checks = [(record.name, partial(_check, candidate, record)) for record in chosen]
        reports.append(candidate.run("oracle", checks))
    return reports
