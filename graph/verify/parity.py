"""parity: a candidate engine against a reference, with a reset between the passes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from arena import Arena
from graph.core.registry import Record
from graph.engines.dtypes import widened
from graph.executor import Graph
from graph.verify.claims import OUR_ENGINES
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
from graph.verify.report import FAILURES, Reports, Result, add_note
from graph.verify.run_sample import (
    LAYOUTS,
    Arrays,
    Trial,
    add_gradients,
    gradients,
    note_limits,
    trials,
)
from graph.verify.users_function import has_infer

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


def _expect(reference: Candidate, trial: Trial, layouts: Sequence[str]) -> Iterator[_Expected]:
    wide = trial.widened(reference.dtype)
    count = len(trial.values(reference.builder())[1])
    for index, layout in product(range(count), layouts):
        g = wide.build(reference.builder(), layout, index)
        value = g.forward(**wide.inputs)[0]
        seed = trial.upstream(value.shape, reference.seed, index)
        yield _Expected(trial, layout, index, value, seed, gradients(g, value, seed))


def _expectations(
    reference: Candidate, record: Record, dtype: str, layouts: Sequence[str]
) -> list[_Expected]:
    """A user's samples also run with other numbers, so that two instances never hold the same."""
    expected: list[_Expected] = []
    for trial in trials(record, dtype, reference.seed):
        expected += _expect(reference, trial, layouts)
        if not trial.built_in:
            with suppress(Exception):  # the op may refuse them, and then `_Run` says so
                expected += [*_expect(reference, trial.with_other_numbers(), layouts[:1])]
    return expected


class _Run:
    """One op's graphs on the candidate, kept from their forward pass until their backward pass."""

    def __init__(self, candidate: Candidate, record: Record, exact: bool) -> None:
        self.result = Result(record.name)
        if exact:
            add_note(self.result, "the engine is its own reference: this checks that it repeats")
        self._candidate, self._exact = candidate, exact
        self._waiting: list[tuple[Graph, np.ndarray, _Expected]] = []
        self._pinned = 0
        self._first: dict[tuple[int, str | None], np.ndarray] = {}

    @contextmanager
    def _accounted(self) -> Iterator[None]:
        """Records any error, and the change in pinned bytes, in this op's result."""
        arena = self._candidate.arena
        self._pinned -= arena.stats().pinned_bytes
        try:
            yield
        except FAILURES as error:
            self.result.raised(error)
        self._pinned += arena.stats().pinned_bytes

    def _forward(self, g: Graph, want: _Expected, place: str) -> np.ndarray:
        got = g.forward(**want.trial.inputs)[0]
        self._add_forward(got, want, place)
        return got

    def _add_forward(self, got: np.ndarray, want: _Expected, place: str) -> None:
        limit = BITWISE if self._exact else want.trial.limits.forward
        self.result.add(compare(got, want.value, limit).at(place))
        self._hold_to_first({None: got}, want, place)

    def _hold_to_first(self, found: dict[Any, np.ndarray], want: _Expected, place: str) -> None:
        """A tolerance in bfloat16 could hide a difference between two calls of the candidate."""
        for name, got in found.items() if want.trial.narrow else ():
            if (first := self._first.setdefault((id(want), name), got)) is not got:
                diff = compare(got, first, BITWISE)
                self.result.add(diff.at(f"{place}, against its first call"), name)

    def _backward(self, g: Graph, got: np.ndarray, want: _Expected, place: str) -> None:
        grads = gradients(g, got, want.seed)
        limit = BITWISE if self._exact else want.trial.limits.gradient
        add_gradients(self.result, grads, want.grads, limit, place)
        self._hold_to_first(grads, want, place)

    def _build(self, want: _Expected) -> Graph:
        return want.trial.build(self._candidate.builder(), want.layout, want.output)

    def forward(self, expected: Sequence[_Expected]) -> None:
        with self._accounted():
            for want in expected:
                self._note_limits(want.trial)
                g = self._build(want)
                # Other numbers go backward last, so the order suits no shared stack or queue.
                at = 0 if want.trial.scaled else len(self._waiting)
                self._waiting.insert(at, (g, self._forward(g, want, want.place), want))
            alone = {it.trial.number for it in expected if not it.trial.built_in}
            if alone - {it.trial.number for it in expected if it.trial.scaled}:
                add_note(self.result, "it refused other numbers, so a sample ran only with its own")

    def _note_limits(self, trial: Trial) -> None:
        note_limits(self.result, trial, self._candidate.dtype)
        if trial.nodes:
            add_note(self.result, "a node is the same on both engines: this checks what it keeps")

    def backward(self) -> None:
        while self._waiting:
            g, got, want = self._waiting.pop()
            with self._accounted():
                self._backward(g, got, want, want.place)
        if self._pinned:
            self.result.faults.append(f"{self._pinned} bytes are still pinned after backward")

    def replay(self, expected: Sequence[_Expected]) -> None:
        """For a user's op or replay: one graph is called again and again, and then compiled."""
        kind = engine_class(self._candidate.engine)
        own_replay = all(kind.replay is not it.replay for it in OUR_ENGINES.values())
        first_layout = [it for it in expected if it.layout == expected[0].layout]
        calls: dict[tuple[int, int], list[_Expected]] = {}
        for want in first_layout:
            if own_replay or not want.trial.built_in:
                calls.setdefault((want.trial.number, want.output), []).append(want)
        with self._accounted():
            for wants in calls.values():
                self._call_again(wants)

    def _call_again(self, wants: list[_Expected]) -> None:
        g = self._build(wants[0])
        masks = g.rng.read()
        for want in (*wants, *wants):
            g.rng.write(masks)
            place = f"{want.place}, in a graph that is called again"
            self._backward(g, self._forward(g, want, place), want, place)
        if not all(map(has_infer, wants[0].trial.nodes)):
            return add_note(self.result, "not compiled, since it has no infer")
        step = g.compile()
        for want in wants:
            g.rng.write(masks)
            self._add_forward(step(**want.trial.inputs)[0], want, f"{want.place}, compiled")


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
    expected: list[tuple[Record, list[_Expected] | BaseException]],
    exact: bool,
) -> list[Result]:
    runs = [_Run(candidate, record, exact) for record, _ in expected]
    with _poisoned(candidate.arena):
        for run, (_, wanted) in zip(runs, expected):
            if isinstance(wanted, BaseException):
                run.result.raised(wanted)
            else:
                run.forward(wanted)
        if schedule == RESET:
            candidate.arena.reset(retain=True)  # so that a stale read is sure to meet poison
        for run in reversed(runs):
            run.backward()
        for run, (_, wanted) in zip(runs, expected):
            if schedule == NO_RESET and not isinstance(wanted, BaseException):
                run.replay(wanted)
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
    backward, in reverse. There is one report for each schedule. For bfloat16, another engine
    gives its reference in float32.

    `engine` and `reference` are names or `Engine` subclasses. An engine that is its own reference
    must give the same bits. An op that leaves a pin behind after backward fails. A user's op also
    runs as a second instance on other numbers, which shows any state that instances share. Under
    "no-reset", one graph of it is then called repeatedly, and compiled.
    """
    for given, known in ((schedules, SCHEDULES), (layouts, LAYOUTS)):
        if isinstance(given, str) or not given or not set(given) <= set(known):
            raise ValueError(f"parity: {given!r} is not a list drawn from {', '.join(known)}")
    chosen = records(ops)
    (dtype,) = chosen_dtypes(dtype, profile, ("float32",))
    kinds = {OUR_ENGINES.get(it) if isinstance(it, str) else it for it in (engine, reference)}
    exact = len(kinds) == 1
    # Two results that were each rounded may be a whole ULP apart, which would hide a truncation.
    trusted = Candidate(reference, dtype if exact else widened(np.dtype(dtype)).name, seed=seed)
    expected: list[tuple[Record, list[_Expected] | BaseException]] = []
    for record in chosen:
        try:
            expected.append((record, _expectations(trusted, record, dtype, layouts)))
        except FAILURES as error:
            error.add_note("(on the reference engine)")
            expected.append((record, error))

    reports = Reports()
    for schedule in schedules:
        candidate = Candidate(engine, dtype, arena=arena, seed=seed, profile=profile)
        results = []
        if candidate.available():
            results = _run_schedule(candidate, schedule, expected, exact)
        reports.append(candidate.report("parity", results, schedule))
    return reports
