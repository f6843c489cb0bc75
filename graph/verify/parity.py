"""parity: a candidate engine against a reference, with a reset between the passes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

import numpy as np

from arena import Arena
from graph.core.registry import Record
from graph.executor import Graph
from graph.verify.diff import BITWISE, compare
from graph.verify.engine_under_test import (
    ArenaChoice,
    Candidate,
    EngineChoice,
    chosen_dtypes,
    engine_class,
)
from graph.verify.op_under_test import OpSelection, records
from graph.verify.provenance import Profile
from graph.verify.report import Reports, Result
from graph.verify.run_sample import (
    LAYOUTS,
    Arrays,
    Trial,
    add_gradients,
    gradients,
    trials,
    upstream,
)
from graph.verify.tolerances import limits_of

NO_RESET, RESET = SCHEDULES = ("no-reset", "reset-between-fwd-bwd")


@dataclass(frozen=True)
class _Expected:
    """What the reference gave for one output of a trial, with nothing between its passes."""

    trial: Trial
    layout: str
    output: int
    value: np.ndarray
    seed: np.ndarray
    grads: Arrays

    @property
    def place(self) -> str:
        return self.trial.place(self.layout, self.output)


def _expectations(
    reference: Candidate, record: Record, layouts: Sequence[str]
) -> Iterator[_Expected]:
    for trial in trials(record, reference.dtype, reference.seed):
        count = len(trial.build(reference.builder(), output=None).outputs)
        for index, layout in product(range(count), layouts):
            g = trial.build(reference.builder(), layout, index)
            value = g.forward(**trial.inputs)[0]
            seed = upstream(value.shape, reference.seed, trial.number, index)
            yield _Expected(trial, layout, index, value, seed, gradients(g, value, seed))


class _Run:
    """One op's graphs on the candidate, kept from their forward pass until their backward pass."""

    def __init__(self, candidate: Candidate, record: Record, exact: bool) -> None:
        self.result = Result(record.name)
        self._candidate = candidate
        limits = limits_of(record, candidate.dtype)
        self._forward_limit = BITWISE if exact else limits.forward
        self._gradient_limit = BITWISE if exact else limits.gradient
        self._waiting: list[tuple[Graph, np.ndarray, _Expected]] = []
        self._pinned = 0

    @contextmanager
    def _accounted(self) -> Iterator[None]:
        """Records any error, and the change in pinned bytes, in this op's result."""
        arena = self._candidate.arena
        self._pinned -= arena.stats().pinned_bytes
        try:
            yield
        except Exception as error:
            self.result.raised(error)
        self._pinned += arena.stats().pinned_bytes

    def forward(self, expected: Sequence[_Expected]) -> None:
        with self._accounted():
            for want in expected:
                g = want.trial.build(self._candidate.builder(), want.layout, want.output)
                got = g.forward(**want.trial.inputs)[0]
                self._waiting.append((g, got, want))
                self.result.add(compare(got, want.value, self._forward_limit).at(want.place))

    def backward(self) -> None:
        while self._waiting:
            g, got, want = self._waiting.pop()
            with self._accounted():
                grads = gradients(g, got, want.seed)
                add_gradients(self.result, grads, want.grads, self._gradient_limit, want.place)
        if self._pinned:
            self.result.faults.append(f"{self._pinned} bytes are still pinned after backward")


@contextmanager
def _poisoned(arena: Arena) -> Iterator[None]:
    before, arena.poison = arena.poison, True
    try:
        yield
    finally:
        arena.poison = before


def _run_schedule(
    candidate: Candidate,
    schedule: str,
    expected: list[tuple[Record, list[_Expected] | Exception]],
    exact: bool,
) -> list[Result]:
    runs = [_Run(candidate, record, exact) for record, _ in expected]
    with _poisoned(candidate.arena):
        for run, (_, wanted) in zip(runs, expected):
            if isinstance(wanted, Exception):
                run.result.raised(wanted)
            else:
                run.forward(wanted)
        if schedule == RESET:
            candidate.arena.reset(retain=True)  # so that a stale read is sure to meet poison
        for run in reversed(runs):
            run.backward()
    return [run.result for run in runs]


def parity(
    ops: OpSelection = None,
    *,
    engine: EngineChoice = "native",
    reference: EngineChoice = "numpy",
    schedules: Sequence[str] = SCHEDULES,
    layouts: Sequence[str] = LAYOUTS,
    dtype: str | None = None,
    profile: str | Profile | None = None,
    arena: ArenaChoice = None,
    seed: int = 0,
) -> Reports:
    """An engine against a reference, in an arena that is poisoned and reset.

    All ops run forward in one arena; then comes the schedule's reset, if it has one; then all run
    backward, in reverse. There is one report for each schedule.
    """
    for given, known in ((schedules, SCHEDULES), (layouts, LAYOUTS)):
        if isinstance(given, str) or not given or not set(given) <= set(known):
            raise ValueError(f"parity: {given!r} is not a list drawn from {', '.join(known)}")
    chosen = records(ops)
    (dtype,) = chosen_dtypes(dtype, profile, ("float32",))
    trusted = Candidate(reference, dtype, seed=seed)
    expected: list[tuple[Record, list[_Expected] | Exception]] = []
    for record in chosen:
        try:
            expected.append((record, list(_expectations(trusted, record, layouts))))
        except Exception as error:
            error.add_note("(on the reference engine)")
            expected.append((record, error))

    reports = Reports()
    for schedule in schedules:
        candidate = Candidate(engine, dtype, arena=arena, seed=seed, profile=profile)
        results = []
        if candidate.available():
            exact = trusted.available() and engine_class(engine) is engine_class(reference)
            results = _run_schedule(candidate, schedule, expected, exact)
        reports.append(candidate.report("parity", results, schedule))
    return reports
