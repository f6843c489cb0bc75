"""ulp: rounding error, in units in the last place (ULPs), against a result of higher precision."""

from __future__ import annotations

import itertools
import os
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graph.builder import Builder
from graph.core.registry import REGISTRY, Record
from graph.engines import ENGINES, _kernels
from graph.engines.native import NativeEngine
from graph.verify.diff import BITWISE, compare
from graph.verify.engine_under_test import (
    ArenaChoice,
    Candidate,
    Check,
    EngineChoice,
    chosen_dtypes,
)
from graph.verify.op_under_test import records
from graph.verify.provenance import Profile
from graph.verify.report import Reports, Result
from graph.verify.run_sample import Trial, gradients, is_float, trials, upstream
from graph.verify.tolerances import Tolerance
from graph.verify.ulp_cases import ULP_CASES, UlpCase

WIDER: dict[str, np.dtype] = {"float32": np.dtype(np.float64), "float64": np.dtype(np.longdouble)}
SWEEP_POINTS = 2**15
DEFAULT_BUDGET = 64
"""For an op that has no ULP case, and so no budget of its own."""


def ulps(got: np.ndarray, exact: np.ndarray, scale: Any = None) -> np.ndarray:
    """The error of each element, in the spacing of its dtype at `scale`, by default at `exact`.

    Two NaNs match, and so do the two zeros. An infinity matches only an exact value that rounds to
    the same one.
    """
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(got.dtype)
        size = np.maximum(np.abs(exact if scale is None else scale), info.smallest_normal)
        spacing = np.ldexp(exact.dtype.type(info.eps), np.frexp(size)[1] - 1)
        error = (np.abs(got - exact) / spacing).astype(np.float64)
    matches = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    return np.where(np.isfinite(got) & np.isfinite(rounded), error, np.where(matches, 0, np.inf))


def sweep_points(dtype: str, rng: np.random.Generator, count: int = SWEEP_POINTS) -> np.ndarray:
    """Every binade of both signs, subnormals included, and densely where functions turn, saturate,
    overflow and underflow."""
    info = np.finfo(dtype)
    unsigned = np.dtype(f"u{info.bits // 8}")
    step = 2**info.bits // count
    patterns = np.arange(count, dtype=unsigned) * step + rng.integers(0, step, count, unsigned)
    reach = 1.01 * (info.nmant - info.minexp)
    dense = [rng.uniform(-edge, edge, count // 4) for edge in (1.5, 6, 30, reach)]
    offsets = 2 ** -rng.uniform(0, info.nmant, count // 16)
    near_one = [sign * (1 + side * offsets) for sign in (1, -1) for side in (1, -1)]
    tiny = info.smallest_normal * offsets
    ends = [info.smallest_subnormal, info.smallest_normal, info.max, -info.max]
    return np.concatenate([patterns.view(dtype), *dense, *near_one, tiny, -tiny, ends], dtype=dtype)


def _add_errors(
    result: Result,
    gradient: str | None,
    got: np.ndarray,
    exact: np.ndarray,
    errors: np.ndarray,
    place: Any,
) -> None:
    """Adds the diff of a value or a gradient. `place(i)` says where the i-th element came from."""
    budget = result.details["budget"]
    with np.errstate(all="ignore"):
        diff = compare(got, exact.astype(got.dtype), Tolerance(0, 0))
    most, worst = float(errors.max(initial=0)), ""
    if most > budget:
        i = int(errors.argmax())
        worst = (
            f"{most:.3g} ULPs, over the budget of {budget}, at {place(i)}: "
            f"{got.flat[i]!s}, expected {exact.flat[i]!s}"
        )
    result.add(replace(diff, mismatches=int((errors > budget).sum()), worst=worst), gradient)
    most = result.details["max_ulps"] = max(most, result.details.get("max_ulps", 0))
    result.details["note"] = f"{most:.3g} of {budget} ULPs"


def _check_case(candidate: Candidate, case: UlpCase, swept: bool, result: Result) -> None:
    dtype, wide = np.dtype(candidate.dtype), WIDER[candidate.dtype]
    if np.finfo(wide).nmant < np.finfo(dtype).nmant + 8:
        raise RuntimeError(f"this platform's long double is too narrow to judge {dtype}")
    if swept:
        columns = [sweep_points(dtype.name, np.random.default_rng(candidate.seed))]
    else:
        columns = list(np.array(case.points, dtype).reshape(len(case.points), -1).T)
    names = ["x"] if len(columns) == 1 else [f"x{i}" for i in range(len(columns))]
    b = candidate.builder()
    g = b.build(case.function(*[b.input(name, requires_grad=True) for name in names]))
    value = g.forward(*columns)
    grads = g.backward(np.ones_like(value))
    if value.dtype != dtype:
        result.faults.append(f"its result is {value.dtype}, and not {dtype}")
    with np.errstate(all="ignore"):
        wanted = case.exact(*[column.astype(wide) for column in columns])

    def place(i: int) -> str:
        return ", ".join(f"{name}={column[i]!s}" for name, column in zip(names, columns))

    result.details.update(budget=case.budget, points=value.size)
    for name, want in zip((None, *names), wanted, strict=True):
        exact = np.broadcast_to(np.asarray(want, wide), value.shape)
        got = grads[name] if name else value
        errors = ulps(got, exact)
        if swept and name:  # a sweep also leaves the domain, where there is no gradient to judge
            errors[~np.isfinite(value)] = 0
        _add_errors(result, name, got, exact, errors, place)


def _evaluate(b: Builder, trial: Trial, seed: int) -> dict[str | None, Sequence[np.ndarray]]:
    """The outputs under None, and the first one's gradients under their inputs' names."""
    g = trial.build(b)
    first, *outputs = g.forward(**trial.inputs)
    grads = gradients(g, first, upstream(first.shape, seed, trial.number))
    return {None: outputs, **{name: [grad] for name, grad in grads.items()}}


def _largest(x: np.ndarray) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def _check_record(candidate: Candidate, record: Record, result: Result) -> None:
    """An op with no ULP case has no exact form, so its float32 results are compared with the NumPy
    engine's float64. Sums can cancel, so the unit is the last place of the largest number among the
    result and the inputs."""
    result.details["budget"] = DEFAULT_BUDGET
    seed = candidate.seed
    for trial in trials(record, "float32", seed):
        ours = _evaluate(candidate.builder(), trial, seed)
        theirs = _evaluate(Builder(engine="numpy", seed=seed), trial.in_float64(), seed)
        inputs = max([_largest(x) for x in trial.inputs.values() if is_float(x)], default=0)
        place = partial("{}, element {}".format, trial.place())
        for name, tensors in theirs.items():
            for got, exact in zip(ours[name], tensors, strict=True):
                if is_float(exact) and got.shape == exact.shape:
                    errors = ulps(got, exact, max(inputs, _largest(exact)))
                    _add_errors(result, name, got, exact, errors, place)
                else:
                    result.add(compare(got, exact, BITWISE).at(trial.place()), name)
    measured = result.details.get("note", "compared exactly")
    result.details["note"] = f"no budget of its own: {measured}"


def _resolve(subject: Any) -> list[UlpCase | Record]:
    """An op's name stands for its ULP cases, or for its record if it has none."""
    if isinstance(subject, str) and ":" in subject:
        with suppress(ImportError, AttributeError):  # `records` then says what is wrong
            subject = pkgutil.resolve_name(subject)
    if isinstance(subject, UlpCase):
        return [subject]
    cases = [case for case in ULP_CASES if subject in (case.name, case.name.split()[0])]
    return [*cases] or [*records([subject])]


def _select(subjects: Any) -> list[UlpCase | Record]:
    if subjects is None:
        return [*ULP_CASES, *records(sorted(set(REGISTRY) - {case.name for case in ULP_CASES}))]
    listed = [subjects] if isinstance(subjects, str | UlpCase | Record) else subjects
    return [case for subject in listed for case in _resolve(subject)]


def _checks(candidate: Candidate, cases: list[UlpCase | Record]) -> Iterator[Check]:
    for case in cases:
        if isinstance(case, UlpCase):
            yield case.name, partial(_check_case, candidate, case, False)
            if case.sweep:
                yield f"{case.name} sweep", partial(_check_case, candidate, case, True)
        elif candidate.dtype == "float32":
            yield case.name, partial(_check_record, candidate, case)


def _isas(engine: EngineChoice) -> tuple[str | None, ...]:
    """Every ISA that this CPU runs. The choice is left to the engine (None) if PINARENA_ISA forces
    one, or if the engine does not use the CPU kernels."""
    kind = ENGINES.get(engine) if isinstance(engine, str) else engine
    native = isinstance(kind, type) and issubclass(kind, NativeEngine)
    return _kernels.ISAS if native and not os.environ.get("PINARENA_ISA") else (None,)


def ulp(
    ops: str | UlpCase | Record | Iterable[str | UlpCase | Record] | None = None,
    *,
    engine: EngineChoice = "native",
    dtype: str | None = None,
    profile: str | Profile | None = None,
    arena: ArenaChoice = None,
    seed: int = 0,
) -> Reports:
    """Values and gradients against a higher precision, within budgets of units in the last place.

    There is one report for each ISA and dtype: by default float32, and float64 too if any of the
    ops has a ULP case.
    """
    cases = _select(ops)
    has_cases = any(isinstance(case, UlpCase) for case in cases)
    dtypes = chosen_dtypes(dtype, profile, tuple(WIDER) if has_cases else ("float32",))
    reports = Reports()
    for isa, name in itertools.product(_isas(engine), dtypes):
        candidate = Candidate(engine, name, arena=arena, seed=seed, profile=profile, isa=isa)
        reports.append(candidate.run("ulp", _checks(candidate, cases)))
    return reports
