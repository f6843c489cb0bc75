"""invariance: a row's results have the same bits in any batch, for every op and a few models."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations

import numpy as np

from graph.builder import Builder
from graph.core.registry import Record
from graph.verify.batches import check_accuracy, check_invariance
from graph.verify.callables import BatchFunction, evaluate
from graph.verify.diff import BITWISE, compare
from graph.verify.engine_under_test import ArenaChoice, Candidate, EngineChoice, chosen_dtypes
from graph.verify.layouts import CANONICAL, Batch, Workload, build_config_matrix
from graph.verify.op_under_test import OpSelection, records
from graph.verify.provenance import Profile
from graph.verify.report import Reports, Result, attempt
from graph.verify.run_sample import Arrays, Trial, gradients, trials, upstream
from graph.verify.tolerances import Tolerance, limits, limits_of
from graph.verify.workloads import LENGTHS, MODELS, tokens

_SAME_FUNCTION = Tolerance(1e-9, 1e-9)


def _batched_operands(trial: Trial) -> tuple[str, ...]:
    """The largest set of operands whose first axis is a batch axis: repeating and reordering their
    rows does the same to the outputs' rows. The test is loose and in float64, so that rounding
    cannot fail it."""
    wide = trial.in_float64()
    g = wide.build(Builder(engine="numpy"))
    outputs = g.forward(**wide.inputs)
    rows = outputs[0].shape[:1]
    if rows in ((), (0,)) or any(out.shape[:1] != rows or not out.size for out in outputs):
        return ()
    picks = np.r_[0, rows[0] - 1 : -1 : -1]
    names = [name for name, x in wide.inputs.items() if x.shape[:1] == rows]
    for count in range(len(names), 0, -1):
        for chosen in combinations(names, count):
            try:
                moved = g.forward(**{**wide.inputs, **{k: wide.inputs[k][picks] for k in chosen}})
            except (ValueError, IndexError):  # these operands' shapes do not fit the others'
                continue
            if all(compare(a, b[picks], _SAME_FUNCTION).ok for a, b in zip(moved, outputs)):
                return chosen
    return ()


def _over_tokens(trial: Trial, batched: tuple[str, ...], builder: Builder) -> BatchFunction:
    """The op, with each token of a batch as one row."""
    g = trial.build(builder)

    def function(batch: Batch) -> Arrays:
        grid = batch.samples.shape
        rows = {k: x.reshape(batch.samples.size, *x.shape[2:]) for k, x in batch.inputs.items()}
        first, *outputs = g.forward(**{**trial.inputs, **{name: rows[name] for name in batched}})
        found = {f"output {i}": output for i, output in enumerate(outputs)}
        grads = gradients(g, first, rows["upstream"])
        found |= {f"gradient of {name}": grads[name] for name in batched if name in grads}
        return {name: x.reshape(*grid, *x.shape[1:]) for name, x in found.items()}

    return function


def _workload(trial: Trial, batched: tuple[str, ...], output: np.ndarray, seed: int) -> Workload:
    rng, samples = np.random.default_rng(seed), []
    for number, length in enumerate(LENGTHS):
        picks = rng.integers(0, len(output), length)
        sample = {name: trial.inputs[name][picks] for name in batched}
        samples.append(sample | {"upstream": upstream((length, *output.shape[1:]), seed, number)})
    return Workload(samples)


def _check_record(
    candidate: Candidate, record: Record, accuracy: Result, invariant: Result
) -> None:
    seed, bounds = candidate.seed, limits_of(record, candidate.dtype)
    everything, with_rows = list(trials(record, candidate.dtype, seed)), []
    for trial in everything:
        place, wide = f"{trial.place()}, ", trial.in_float64()
        exact = wide.build(Builder(engine="numpy", seed=seed)).forward(**wide.inputs)[0]
        if batched := () if record.mixes_rows else _batched_operands(trial):
            with_rows.append(trial.number)
            workload = _workload(trial, batched, exact, seed)
            function = _over_tokens(trial, batched, candidate.builder())
            check_invariance(invariant, function, workload, build_config_matrix(), seed, place)
            reference = _over_tokens(wide, batched, Builder(engine="numpy"))
            got = evaluate(function, workload, CANONICAL, seed)
            check_accuracy(accuracy, got, reference, workload, bounds, place)
        else:
            first, second = (trial.build(candidate.builder()).forward(**trial.inputs) for _ in "12")
            invariant.add(compare(second[0], first[0], BITWISE).at(f"{place}run twice"))
            accuracy.add(compare(first[0], exact, bounds.forward).at(trial.place()))
    if record.mixes_rows:
        invariant.details["note"] = f"only checked to be repeatable: {record.mixes_rows}"
    elif with_rows:
        invariant.details["note"] = f"{len(with_rows)} of {len(everything)} samples have a batch"
    else:
        invariant.faults.append(
            "in no sample does a row of the output depend only on its own row of the inputs: "
            "if that is meant, say why in the record's mixes_rows"
        )


def _check_model(candidate: Candidate, name: str, accuracy: Result, invariant: Result) -> None:
    model, seed = MODELS[name], candidate.seed
    workload = Workload(tokens(candidate.dtype, seed))
    function = model.build(candidate.builder(), candidate.dtype)
    configs = build_config_matrix() if model.chunks else build_config_matrix(None)
    check_invariance(invariant, function, workload, configs, seed)
    reference = model.build(Builder(engine="numpy"), "float64")
    got = evaluate(function, workload, CANONICAL, seed)
    check_accuracy(accuracy, got, reference, workload, limits(candidate.dtype, "model"))


def _checks(ops: OpSelection) -> Iterator[tuple[str, Callable[..., None], Record | str]]:
    chosen: OpSelection = [*records(None), *MODELS] if ops is None else ops
    for item in [chosen] if isinstance(chosen, str | Record) else chosen or ():
        if isinstance(item, str) and item in MODELS:
            yield item, _check_model, item
        else:
            (record,) = records([item])
            yield record.name, _check_record, record


def invariance(
    ops: OpSelection = None,
    *,
    engine: EngineChoice = "native",
    dtype: str | None = None,
    profile: str | Profile | None = None,
    arena: ArenaChoice = None,
    seed: int = 0,
) -> Reports:
    """Outputs and input gradients have the same bits in every batch layout.

    It runs ops, and the workloads "log_probabilities", "gpt" and "gpt_gradients": by default, all.
    The second report is their accuracy against the NumPy engine in float64.
    """
    checks = list(_checks(ops))
    (dtype,) = chosen_dtypes(dtype, profile, ("float32",))
    candidate = Candidate(engine, dtype, arena=arena, seed=seed, profile=profile)
    invariant, accuracy = [], []
    for name, check, item in checks if candidate.available() else ():
        accuracy.append(Result(name))
        invariant.append(attempt(name, partial(check, candidate, item, accuracy[-1])))
        accuracy[-1].error = invariant[-1].error
    return Reports(
        [candidate.report("invariance", invariant), candidate.report("accuracy", accuracy)]
    )
