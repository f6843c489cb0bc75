"""invariance: a row's results have the same bits in any batch, for every op and a few models."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from math import prod

import numpy as np

from graph.builder import Builder
from graph.core.registry import Record
from graph.engines.tensor import Shape
from graph.verify.batches import check_accuracy, check_invariance
from graph.verify.callables import evaluate
from graph.verify.diff import BITWISE, compare
from graph.verify.engine_under_test import ArenaChoice, Candidate, EngineChoice, chosen_dtypes
from graph.verify.executions import check_executions
from graph.verify.layouts import CANONICAL, Batch, Workload, build_config_matrix
from graph.verify.op_under_test import OpSelection, as_list, records
from graph.verify.provenance import Profile
from graph.verify.reference import Reference, Results, other_engine
from graph.verify.report import FAILURES, GRADIENT_OF, Reports, Result, add_note, attempt
from graph.verify.run_sample import (
    Arrays,
    Trial,
    add_gradients,
    gradients,
    note_limits,
    trials,
    upstream,
)
from graph.verify.tolerances import Tolerance, limits
from graph.verify.workloads import LENGTHS, MODELS, tokens

_SAME_FUNCTION = Tolerance(1e-9, 1e-9)
SMALL_BATCH, LARGE_BATCH = 16, 1031
MAX_LARGE_BATCH_ELEMENTS = 2**22


def _batched_operands(trial: Trial) -> tuple[str, ...]:
    """The largest set of operands whose first axis is a batch axis: repeating and reordering their
    rows does the same to the outputs' rows. The test is loose and in float64, so that rounding
    cannot fail it."""
    wide = trial.widened()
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
            except (ValueError, IndexError, RuntimeError):  # their shapes do not fit the others'
                continue
            if all(compare(a, b[picks], _SAME_FUNCTION).ok for a, b in zip(moved, outputs)):
                return chosen
    return ()


class _Rows:
    """The op as a function of rows: those of its batched operands, and of each output's seed."""

    def __init__(
        self, candidate: Candidate, trial: Trial, batched: tuple[str, ...], shapes: list[Shape]
    ) -> None:
        self._trial, self._batched, self._shapes = trial, batched, shapes
        self._graphs = [trial.build(candidate.builder(), output=i) for i in range(len(shapes))]
        self._seed, self.count = candidate.seed, shapes[0][0]

    def take(self, picks: np.ndarray, *draw: int) -> Arrays:
        """These rows of the sample, with new seeds."""
        rows = {name: self._trial.inputs[name][picks] for name in self._batched}
        for i, shape in enumerate(self._shapes):
            rows[f"upstream {i}"] = upstream((len(picks), *shape[1:]), self._seed, i, *draw)
        return rows

    def __call__(self, rows: Arrays) -> Arrays:
        inputs, found = self._trial.inputs | {name: rows[name] for name in self._batched}, {}
        for i, g in enumerate(self._graphs):
            output = found[f"output {i}"] = g.forward(**inputs)[0]
            grads = gradients(g, output, rows[f"upstream {i}"])
            source = f" from output {i}" if i else ""
            found |= {GRADIENT_OF + k + source: grads[k] for k in self._batched if k in grads}
        return found

    def over_tokens(self, batch: Batch) -> Arrays:
        """Each token of the batch is one row."""
        grid = batch.samples.shape
        found = self({k: x.reshape(prod(grid), *x.shape[2:]) for k, x in batch.inputs.items()})
        return {name: x.reshape(*grid, *x.shape[1:]) for name, x in found.items()}

    def workload(self) -> Workload:
        rng = np.random.default_rng(self._seed)
        picks = [rng.integers(0, self.count, length) for length in LENGTHS]
        return Workload([self.take(rows, number) for number, rows in enumerate(picks)])


def _check_sizes(result: Result, op: _Rows, trial: Trial) -> None:
    """The layouts have few rows, but code often takes another path for many. So the sample's own
    batch, and for a user's op a large one, is compared with the same rows a few at a time."""
    if trial.built_in and op.count <= SMALL_BATCH:
        return
    rows, step = op.take(np.arange(op.count)), min(SMALL_BATCH, (op.count + 1) // 2)
    parts = [op({k: x[i : i + step] for k, x in rows.items()}) for i in range(0, op.count, step)]
    want = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    sizes, width = [op.count], max(x[0].size for x in rows.values())
    if not trial.built_in and op.count < LARGE_BATCH <= MAX_LARGE_BATCH_ELEMENTS // width:
        sizes.append(LARGE_BATCH)
    for size in sizes:
        picks = np.arange(size) % op.count
        for name, got in op({k: x[picks] for k, x in rows.items()}).items():
            diff = compare(got, want[name][picks], BITWISE)
            place = f"{trial.place()}, {name}, {size} rows at once against {step} at a time"
            result.add(diff.at(place), name.partition(GRADIENT_OF)[2] or None)


def _has_two_rows(trial: Trial, batched: tuple[str, ...]) -> bool:
    """Copies of one row cannot show that rows mix."""
    return any((trial.inputs[name] != trial.inputs[name][:1]).any() for name in batched)


def _check_accuracy(result: Result, trial: Trial, got: Results, exact: Results) -> None:
    for index in [index for index, name in exact if name is None]:
        place, row = trial.place(output=index), trial.limits
        result.add(compare(got[index, None], exact[index, None], row.forward).at(place))
        want = {name: x for (i, name), x in exact.items() if name and i == index}
        add_gradients(result, {name: got[index, name] for name in want}, want, row.gradient, place)


def _check_record(
    record: Record, candidate: Candidate, accuracy: Result, invariant: Result
) -> None:
    seed = candidate.seed
    reference = Reference(candidate, record)
    everything, with_rows = list(trials(record, candidate.dtype, seed)), 0
    for trial in everything:
        note_limits(accuracy, trial, candidate.dtype)
        got = reference.run_candidate(trial)
        if batched := () if record.mixes_rows else _batched_operands(trial):
            with_rows += _has_two_rows(trial, batched)
            shapes = [x.shape for (_, name), x in got.items() if name is None]
            op, place = _Rows(candidate, trial, batched, shapes), f"{trial.place()}, "
            configs = build_config_matrix()
            check_invariance(invariant, op.over_tokens, op.workload(), configs, seed, place)
            _check_sizes(invariant, op, trial)
        else:
            for (index, name), again in reference.run_candidate(trial).items():
                diff = compare(again, got[index, name], BITWISE)
                invariant.add(diff.at(f"{trial.place(output=index)}, run twice"), name)
        try:
            _check_accuracy(accuracy, trial, got, reference.expected(trial, got, accuracy))
        except FAILURES as error:  # a fault of the reference says nothing of invariance
            accuracy.raised(error)
    if record.mixes_rows:
        add_note(invariant, f"only checked to be repeatable: {record.mixes_rows}")
    elif with_rows:
        add_note(invariant, f"{with_rows} of {len(everything)} samples have a batch")
    else:
        invariant.faults.append(
            "no sample has two different rows, each of whose outputs depends only on its own "
            "inputs: if the op has no such rows, say why in the record's mixes_rows"
        )


def _check_model(name: str, candidate: Candidate, accuracy: Result, invariant: Result) -> None:
    model, seed = MODELS[name], candidate.seed
    workload = Workload(tokens(candidate.dtype, seed))
    function = model.build(candidate.builder(), candidate.dtype)
    configs = build_config_matrix() if model.chunks else build_config_matrix(None)
    check_invariance(invariant, function, workload, configs, seed)
    reference = model.build(Builder(engine=other_engine(candidate)), "float64")
    got = evaluate(function, workload, CANONICAL, seed)
    check_accuracy(accuracy, got, reference, workload, lambda _: limits(candidate.dtype, "model"))


_Check = Callable[[Candidate, Result, Result], None]
_WORKLOADS: dict[str, _Check] = {name: partial(_check_model, name) for name in MODELS}
_WORKLOADS["gpt_step"] = check_executions


def _checks(ops: OpSelection) -> Iterator[tuple[str, _Check]]:
    for item in as_list([*records(None), *_WORKLOADS] if ops is None else ops):
        if isinstance(item, str) and item in _WORKLOADS:
            yield item, _WORKLOADS[item]
        else:
            (record,) = records([item])
            yield record.name, partial(_check_record, record)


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

    It runs ops, and the workloads "log_probabilities", "gpt", "gpt_gradients" and "gpt_step": by
    default, all. The last is one training step, compiled or not and on several threads.
    The second report is their accuracy against float64: a user's twin, or another engine.

    A sample with many rows also runs whole against a few rows at a time, and a user's op runs on
    1,031 rows as well. An op with `mixes_rows` is only checked to give the same bits twice.
    """
    checks = list(_checks(ops))
    (dtype,) = chosen_dtypes(dtype, profile, ("float32",))
    candidate = Candidate(engine, dtype, arena=arena, seed=seed, profile=profile)
    invariant, accuracy = [], []
    for name, check in checks if candidate.available() else ():
        accuracy.append(Result(name))
        invariant.append(attempt(name, partial(check, candidate, accuracy[-1])))
        accuracy[-1].error = invariant[-1].error or accuracy[-1].error
    return Reports(
        [candidate.report("invariance", invariant), candidate.report("accuracy", accuracy)]
    )
