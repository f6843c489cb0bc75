"""ulp: rounding error, in units in the last place (ULPs), against a result of higher precision."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from ml_dtypes import finfo

from graph.core.registry import REGISTRY, Record
from graph.engines import ENGINES, _kernels
from graph.engines.dtypes import is_narrow
from graph.engines.native import NativeEngine
from graph.verify.diff import BITWISE, compare
from graph.verify.engine_under_test import (
    ArenaChoice,
    Candidate,
    Check,
    EngineChoice,
    chosen_dtypes,
    widest_float,
)
from graph.verify.op_under_test import as_list, load, records
from graph.verify.provenance import Profile
from graph.verify.reference import Reference, Results
from graph.verify.report import Reports, Result, add_note
from graph.verify.run_sample import Trial, has_rounded_saves, is_float, note_limits, trials
from graph.verify.spacing import spacing, sweep_points, ulps
from graph.verify.tolerances import SAVED_FACTORS, Tolerance, U, largest
from graph.verify.ulp_cases import ULP_CASES, UlpCase
from graph.verify.users_function import UsersFunction

WIDER = {"bfloat16": np.float64, "float32": np.float64, "float64": np.longdouble}
DEFAULT_BUDGET = 64
"""For an op that has no ULP case, and so no budget of its own."""


def _add_errors(
    result: Result,
    gradient: str | None,
    got: np.ndarray,
    exact: np.ndarray,
    errors: np.ndarray,
    budget: float,
    place: Any,
) -> None:
    """Adds the diff of a value or a gradient. `place(i)` says where the i-th element came from."""
    with np.errstate(all="ignore"):
        diff = compare(got, exact.astype(got.dtype), Tolerance(0, 0))
    most, worst = float(errors.max(initial=0)), ""
    if most > budget:
        i = int(errors.argmax())
        worst = (
            f"{most:.3g} ULPs, over the budget of {budget:g}, at {place(i)}: "
            f"{got.flat[i]!s}, expected {exact.flat[i]!s}"
        )
    result.add(replace(diff, mismatches=int((errors > budget).sum()), worst=worst), gradient)
    # The line shows the error that came nearest to its budget.
    shown = result.details
    if "max_ulps" not in shown or most - budget > shown["max_ulps"] - shown["budget"]:
        shown.update(max_ulps=most, budget=budget)


def _measured(result: Result) -> str:
    if "max_ulps" not in result.details:
        return "compared exactly"
    return "{max_ulps:.3g} of {budget:.4g} ULPs".format(**result.details)


def _check_case(candidate: Candidate, case: UlpCase, swept: bool, result: Result) -> None:
    dtype, wide = np.dtype(candidate.dtype), np.dtype(WIDER[candidate.dtype])
    if finfo(wide).nmant < finfo(dtype).nmant + 8:
        raise RuntimeError(f"this platform's long double is too narrow to judge {dtype}")
    if swept:
        columns = [sweep_points(dtype.name, np.random.default_rng(candidate.seed))]
    else:
        columns = list(np.array(case.points, dtype).reshape(len(case.points), -1).T)
    names = ["x"] if len(columns) == 1 else [f"x{i}" for i in range(len(columns))]
    b = candidate.builder()
    function = UsersFunction(case.function, case.name)
    g = b.build(function(*[b.input(name, dtype, requires_grad=True) for name in names]))
    value = g.forward(*columns)
    budget = gradient_budget = case.budget
    if is_narrow(dtype):
        budget = case.budget if case.bfloat16_budget is None else case.bfloat16_budget
        gradient_budget = budget + SAVED_FACTORS * has_rounded_saves(g)
    signs = np.ones_like(value)
    signs.flat[::2] = -1  # which rounds nothing, and shows a backward that ignores its gradient
    grads = {name: np.where(signs < 0, -x, x) for name, x in g.backward(signs).items()}
    if value.dtype != dtype:
        result.faults.append(f"its result is {value.dtype}, and not {dtype}")
    with np.errstate(all="ignore"):
        wanted = case.exact(*[column.astype(wide) for column in columns])
    if isinstance(wanted[0], np.ndarray) and is_float(wanted[0]) and wanted[0].dtype < wide:
        result.faults.append(f"its exact value is only {wanted[0].dtype}: keep it in {wide}")

    def place(i: int) -> str:
        return ", ".join(f"{name}={column[i]!s}" for name, column in zip(names, columns))

    result.details.update(points=value.size)
    for name, want in zip((None, *names), wanted, strict=True):
        exact = np.broadcast_to(np.asarray(want, wide), value.shape)
        got = grads[name] if name else value
        errors = ulps(got, exact)
        if swept and name:  # a sweep also leaves the domain, where there is no gradient to judge
            errors[~np.isfinite(value)] = 0
        _add_errors(result, name, got, exact, errors, gradient_budget if name else budget, place)
    add_note(result, _measured(result))


def _sizes_in_place(reference: Reference, trial: Trial, index: int, exact: np.ndarray) -> Any:
    """If an output is elementwise, the largest number among each element and its own inputs."""
    try:
        spread = {name: np.broadcast_to(x, exact.shape) for name, x in trial.inputs.items()}
        some = {name: x.ravel()[::-2].copy() for name, x in spread.items()}
        alone = reference.exact(replace(trial, inputs=some))[index, None]
    except Exception:  # it needs its shapes, so it is not elementwise
        return None
    if not compare(alone, exact.ravel()[::-2], Tolerance(0, 1e-9)).ok:
        return None
    floats = [exact, *[x.astype(exact.dtype) for x in spread.values() if is_float(x)]]
    return np.max([np.where(np.isfinite(x), np.abs(x), 0) for x in floats], axis=0)


def _record_errors(
    trial: Trial, gradient: bool, got: np.ndarray, exact: np.ndarray, scale: Any
) -> tuple[np.ndarray, float]:
    """The errors, where the numbers behind each element are of size `scale`, and their budget."""
    if not is_narrow(got.dtype):
        return ulps(got, exact, scale), DEFAULT_BUDGET
    limit = trial.limits.gradient if gradient else trial.limits.forward
    if limit.of_largest:  # several roundings; a last place is at least U of its number
        return ulps(got, exact, scale), round((limit.rtol + limit.of_largest) / U)
    return ulps(got, exact, slack=DEFAULT_BUDGET * spacing(np.float32, scale)), 0.5


def _check_record(
    candidate: Candidate, record: Record, known: dict[int, Results], result: Result
) -> None:
    """An op with no ULP case has no exact form, so its results are compared with a `Reference`.
    Sums can cancel, so the unit is the last place of the largest number among the result and the
    inputs. The large numbers of an elementwise function do not excuse its small ones."""
    result.details["budget"] = DEFAULT_BUDGET
    reference = Reference(candidate, record, known)
    for trial in trials(record, candidate.dtype, candidate.seed):
        note_limits(result, trial, "ulp")
        ours = reference.run_candidate(trial)
        inputs = largest(*filter(is_float, trial.inputs.values()))
        for (index, name), exact in reference.expected(trial, ours, result).items():
            got, place = ours[index, name], trial.place(output=index)
            if not (is_float(exact) and is_float(got) and got.shape == exact.shape):
                result.add(compare(got, exact, BITWISE).at(place), name)
                continue
            if exact.dtype != "float64" and inputs and not (name or trial.built_in):
                result.faults.append(f"{place}: its reference is only {exact.dtype}")
            measure = partial(_record_errors, trial, bool(name), got, exact)
            errors, budget = measure(max(inputs, largest(exact)))
            in_doubt = not name and measure(exact)[0].max(initial=0) > budget
            if in_doubt and record.tolerance == "elementwise":
                sizes = _sizes_in_place(reference, trial, index, exact)
                errors = errors if sizes is None else measure(sizes)[0]
            where = partial("{}, element {}".format, place)
            _add_errors(result, name, got, exact, errors, budget, where)
    add_note(result, f"no budget of its own: {_measured(result)}")


def _resolve(subject: Any) -> list[UlpCase | Record]:
    """An op's name stands for its ULP cases, or for its record if it has none."""
    if isinstance(subject, str) and subject not in REGISTRY and ":" in subject:
        subject = load(subject)
    if isinstance(subject, UlpCase):
        return [subject]
    cases = [case for case in ULP_CASES if subject in (case.name, case.name.split()[0])]
    return [*cases] or [*records([subject])]


def _select(subjects: Any) -> list[UlpCase | Record]:
    if subjects is None:
        return [*ULP_CASES, *records(sorted(set(REGISTRY) - {case.name for case in ULP_CASES}))]
    return [case for subject in as_list(subjects) for case in _resolve(subject)]


def _checks(
    candidate: Candidate,
    cases: list[UlpCase | Record],
    known: defaultdict[int, dict[int, Results]] | None,
) -> Iterator[Check]:
    """`known` keeps the reference's results for each record. With None, records are left out."""
    for number, case in enumerate(cases):
        if isinstance(case, UlpCase):
            yield case.name, partial(_check_case, candidate, case, False)
            if case.sweep:
                yield f"{case.name} sweep", partial(_check_case, candidate, case, True)
        elif known is not None:
            yield case.name, partial(_check_record, candidate, case, known[number])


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
    ops has a ULP case. An op with no case runs in float64 only if it is named.

    A case's exact form is evaluated in a wider float, at the already rounded input. Two NaNs match,
    so do the two zeros, and infinities must match in sign.

    An op with no case runs its samples against float64, and may be off by 64 ULPs of the largest
    number among its inputs and its result. For the value of an elementwise function, those are each
    element's own. The reference is a user's twin, or else another engine. So a node with no twin
    has only its rounding measured, and fails if its float64 run is no more precise.

    In bfloat16 a sweep is all 65,536 values. One of our ops may be off by half a ULP, plus its
    float32 budget in float32's ULPs. If forward saves a rounded value, a case's gradient may be off
    by 3 ULPs more.
    """
    cases = _select(ops)
    has_cases = any(isinstance(case, UlpCase) for case in cases)
    both = has_cases and widest_float(engine) == np.float64
    dtypes = chosen_dtypes(dtype, profile, ("float32", "float64") if both else ("float32",))
    reports = Reports()
    known: defaultdict[int, dict[int, Results]] = defaultdict(dict)
    for isa, name in itertools.product(_isas(engine), dtypes):
        candidate = Candidate(engine, name, arena=arena, seed=seed, profile=profile, isa=isa)
        with_records = name != "float64" if ops is None else name == dtypes[0]
        checks = _checks(candidate, cases, known if with_records else None)
        reports.append(candidate.run("ulp", checks))
    return reports
