"""oracle: every op against the same function in PyTorch (its `twin`), forward and backward."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from graph.core.registry import Record
from graph.verify.diff import compare
from graph.verify.engine_under_test import ArenaChoice, Candidate, EngineChoice, chosen_dtypes
from graph.verify.op_under_test import OpSelection, records
from graph.verify.provenance import Profile
from graph.verify.report import Reports, Result
from graph.verify.run_sample import (
    LAYOUTS,
    Arrays,
    Trial,
    add_gradients,
    as_tuple,
    gradients,
    is_float,
    trials,
    upstream,
    widened,
)
from graph.verify.tolerances import limits_of


def _run_twin(torch: Any, trial: Trial, inputs: Arrays) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """PyTorch's outputs, and those of its input tensors that require gradients."""
    leaves = {name: torch.tensor(x.copy(), requires_grad=is_float(x)) for name, x in inputs.items()}
    call = trial.call_with([*leaves.values()])
    outputs = as_tuple(trial.record.twin(torch, *call.args, **call.kwargs))
    return outputs, {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}


def _twin_gradients(torch: Any, output: Any, leaves: dict[str, Any], seed: np.ndarray) -> Arrays:
    if not output.is_floating_point():
        return {}
    if not (output.requires_grad and leaves):
        return {name: np.zeros(leaf.shape) for name, leaf in leaves.items()}
    weight = torch.from_numpy(seed).to(output.dtype)
    found = torch.autograd.grad(output, [*leaves.values()], weight, True, materialize_grads=True)
    return {name: grad.detach().numpy() for name, grad in zip(leaves, found)}


def _check_trial(torch: Any, candidate: Candidate, trial: Trial, result: Result) -> None:
    limits = limits_of(trial.record, candidate.dtype)
    # PyTorch gives the dtypes at the run's precision, and the values in float64, so that its own
    # rounding takes none of the tolerance.
    dtypes = [out.detach().numpy().dtype for out in _run_twin(torch, trial, trial.inputs)[0]]
    wanted, leaves = _run_twin(torch, trial, widened(trial.inputs))
    for index, want in enumerate(wanted):
        seed = upstream(tuple(want.shape), candidate.seed, trial.number, index)
        want_grads = _twin_gradients(torch, want, leaves, seed)
        for layout in LAYOUTS:
            place = trial.place(layout, index)
            g = trial.build(
                candidate.builder(seed=0), layout, index
            )  # a random op's twin uses seed 0
            got, *outputs = g.forward(**trial.inputs)
            result.add(compare(got, want.detach().numpy(), limits.forward).at(place))
            if (ours := [out.dtype for out in outputs]) != dtypes:
                result.faults.append(f"{place}: it gives {ours}, and the twin {dtypes}")
            if result.faults or got.shape != seed.shape:
                return g.release_saved()
            grads = {k: v for k, v in gradients(g, got, seed).items() if k in trial.inputs}
            add_gradients(result, grads, want_grads, limits.gradient, place)


def _check(torch: Any, candidate: Candidate, record: Record, result: Result) -> None:
    if record.differs:
        result.details["note"] = f"differs on purpose: {record.differs}"
    with torch.enable_grad():
        for trial in trials(record, candidate.dtype, candidate.seed):
            _check_trial(torch, candidate, trial, result)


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
    """
    chosen, reports = records(ops), Reports()
    for name in chosen_dtypes(dtype, profile, ("float32", "float64")):
        candidate = Candidate(engine, name, arena=arena, seed=seed, profile=profile)
        try:
            import torch
        except ImportError as error:
            missing = f"the oracle needs PyTorch: pip install 'pinarena[torch]' ({error})"
            reports.append(candidate.report("oracle", [Result("torch", error=missing)]))
            continue
        checks = [(record.name, partial(_check, torch, candidate, record)) for record in chosen]
        reports.append(candidate.run("oracle", checks))
    return reports
