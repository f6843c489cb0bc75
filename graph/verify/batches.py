"""Batch invariance of any callable: the same bits for a token, whatever the layout."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from graph.executor import Graph
from graph.verify.callables import BatchFunction, Observed, evaluate, graph_function
from graph.verify.diff import BITWISE, Diff, compare, mismatch
from graph.verify.engine_under_test import check_seed
from graph.verify.layouts import (
    CANONICAL,
    Batch,
    BrokenKeys,
    Config,
    Workload,
    build_config_matrix,
)
from graph.verify.provenance import Profile, default_profile, find_profile
from graph.verify.report import GRADIENT_OF, Report, Reports, Result, add_note, attempt
from graph.verify.run_sample import Arrays, is_float, widened
from graph.verify.tolerances import (
    ROUNDED_SAVES,
    TOLERANCES,
    UNROUNDED_INPUTS,
    Limits,
    Tolerance,
    limits,
)

Bounds = Callable[[str], Limits]
"""The limits of an output, by its name."""


class InvarianceRow(NamedTuple):
    tensor: str
    configs: tuple[str, str]
    transform: str
    max_abs: float
    mean_abs: float
    max_rel: float
    passed: bool


@dataclass
class ForwardInvarianceReport:
    """Two reports, since a function can be invariant but wrong, or accurate but not invariant."""

    invariance: Report
    accuracy: Report | None
    """None if no reference was given."""

    @property
    def reports(self) -> Reports:
        return Reports(it for it in (self.invariance, self.accuracy) if it is not None)

    @property
    def rows(self) -> list[InvarianceRow]:
        results = [result for report in self.reports for result in report.results]
        rows = [row for result in results for row in result.details.get("rows", ())]
        return [InvarianceRow(**row | {"configs": tuple(row["configs"])}) for row in rows]

    @property
    def ok(self) -> bool:
        return self.reports.ok

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return str(self.reports)


class InvarianceError(AssertionError):
    def __init__(self, report: ForwardInvarianceReport) -> None:
        super().__init__(report)
        self.report = report


def add_rows(
    result: Result,
    diffs: dict[str, Diff],
    configs: tuple[str, str],
    transform: str,
    place: str = "",
) -> None:
    for tensor, diff in diffs.items():
        gradient = tensor.removeprefix(GRADIENT_OF) if tensor.startswith(GRADIENT_OF) else None
        result.add(diff.at(f"{place}{tensor}, {' against '.join(configs)}"), gradient)
        row = InvarianceRow(
            tensor, configs, transform, diff.max_abs, diff.mean_abs, diff.max_rel, diff.ok
        )
        result.details.setdefault("rows", []).append(row._asdict() | {"configs": [*configs]})


def limit_of(output: str, row: Limits) -> Tolerance:
    return row.gradient if output.startswith(GRADIENT_OF) else row.forward


def _diffs(workload: Workload, got: Arrays, want: Arrays, bounds: Bounds | None) -> dict[str, Diff]:
    diffs = {}
    for name in {**want, **got}:
        if name not in got or name not in want:
            diffs[name] = mismatch("only one side has this output")
            continue
        limit = BITWISE if bounds is None else limit_of(name, bounds(name)).over(want[name])
        diff = compare(got[name], want[name], limit)
        if not diff.ok and got[name].shape == want[name].shape:
            tokens = enumerate(zip(got[name], want[name]))
            token, first = next((i, d) for i, pair in tokens if not (d := compare(*pair, limit)).ok)
            diff = replace(diff, worst=first.worst)
            diff = diff.at("sample {}, position {}".format(*workload.key(token)))
        diffs[name] = diff
    return diffs


def check_invariance(
    result: Result,
    function: BatchFunction,
    workload: Workload,
    configs: Sequence[Config],
    seed: int,
    place: str = "",
) -> None:
    """Compares every layout with the canonical one, which is itself run twice."""
    config = CANONICAL
    try:
        want = evaluate(function, workload, CANONICAL, seed)
        for name in [name for name, x in want.items() if x.size and not np.isfinite(x).any()]:
            add_note(result, f"{place}{name} has no finite value")
        for config in configs:
            diffs = _diffs(workload, evaluate(function, workload, config, seed), want, None)
            add_rows(result, diffs, (config.name, CANONICAL.name), config.transform, place)
    except BrokenKeys as problem:
        result.faults.append(f"{place}{config.name}: {problem}")


def check_accuracy(
    result: Result,
    got: Arrays,
    reference: BatchFunction,
    workload: Workload,
    bounds: Bounds,
) -> Arrays:
    """Compares outputs in the canonical layout with those of a reference on float64 inputs, and
    returns the latter."""

    def in_float64(batch: Batch) -> Any:
        return reference(replace(batch, inputs=widened(batch.inputs)))

    want = evaluate(in_float64, workload, CANONICAL, 0)
    diffs = _diffs(workload, got, want, bounds)
    add_rows(result, diffs, (CANONICAL.name, "float64 reference"), "precision")
    return want


def _check_reference(result: Result, got: Arrays, want: Arrays, itself: bool) -> None:
    """A reference that is no more precise than the function would repeat its rounding."""
    for name in [name for name in want if name in got and is_float(got[name])]:
        wider = want[name].itemsize > got[name].itemsize
        if not wider and (itself or want[name].itemsize < 8):
            problem = "is the function itself, in" if itself else "is only"
            result.faults.append(f"{name}: the reference {problem} {want[name].dtype}")


def check_batch_invariance(
    function: BatchFunction | Graph,
    samples: Sequence[Any],
    *,
    reference: BatchFunction | None = None,
    configs: Sequence[Config] | None = None,
    tolerance: str = "model",
    profile: str | Profile | None = None,
    provenance: Callable[[], Mapping[str, Any]] | None = None,
    name: str | None = None,
    seed: int = 0,
) -> ForwardInvarianceReport:
    """Runs `function(batch)` on `samples` in each of `configs`, and asks for the same bits.

    With a float64 `reference`, accuracy is checked too, by the `tolerance` row of the table for the
    dtype that ran. `function` may also be a `Graph`, whose inputs are fed by name.

    A sample is an array of (time, ...), which the batch names "x", or a dict of such arrays.
    Outputs are keyed by sample and position, and a missing or extra key fails. Each of the report's
    `rows` has a `tensor`, a pair of `configs`, a `transform`, `max_abs`, `mean_abs`, `max_rel` and
    `passed`.

    `provenance()` may return a dict of facts that cannot be observed: `engine` (or
    `actual_engine`), `device`, `isa`, `compute_capability`, `threads`, `dtype`, `emulated`,
    `software` and `fallback_reason`. An unknown key raises. If an observation contradicts a claim,
    the report fails.
    """
    check_seed(seed)
    workload = Workload(samples)
    configs = build_config_matrix() if configs is None else list(configs)
    if not any(workload.differs_from_canonical(config, seed) for config in configs):
        raise ValueError("invariance needs a layout whose batches differ from the canonical one's")
    limits("float32", tolerance)
    contract = None if profile is None else find_profile(profile)
    label = name or str(getattr(function, "__name__", type(function).__name__))
    plain = graph_function(function) if isinstance(function, Graph) else function
    call = Observed(plain, provenance, contract)
    if isinstance(function, Graph) and contract and contract.strict:
        held = {p.dtype.name for p in function.schedule.parameters.values() if is_float(p)}
        if held and contract.dtype not in held:
            call.observer.fallbacks.add(f"the graph's parameters are {', '.join(sorted(held))}")

    def invariant(result: Result) -> None:
        check_invariance(result, call, workload, configs, seed)
        if claimed := (call.observer.facts or {}).get("claimed"):
            add_note(result, f"claimed, and not observed: {', '.join(claimed)}")
        if reference is None and tolerance != "model":
            add_note(result, "the tolerance was not used, since there is no reference")

    def bounds(output: str) -> Limits:
        dtype = call.dtypes[output]
        if dtype == "bfloat16":  # what a function saves cannot be seen
            dtype = ROUNDED_SAVES if workload.floats <= {dtype} else UNROUNDED_INPUTS
        return limits(dtype if dtype in TOLERANCES else "float64", tolerance)

    def accuracy(result: Result) -> None:
        assert reference is not None
        got = evaluate(call, workload, CANONICAL, seed)
        want = check_accuracy(result, got, reference, workload, bounds)
        if reference == function:
            add_note(result, "the reference is the function itself: only rounding is measured")
        _check_reference(result, got, want, itself=reference == function)

    same = attempt(label, invariant)
    close = None if reference is None else attempt(label, accuracy)
    if call.bad_claim:
        raise call.bad_claim
    seen = call.observer.provenance(label, contract.family if contract else "any", int(seed))
    if contract is None:  # with no profile named, the one for the observed engine applies
        contract = default_profile(seen.actual_engine or "unknown", seen.dtype or "unknown")
        seen = replace(seen, requested_engine=contract.family)
    return ForwardInvarianceReport(
        Report("invariance", contract, seen, [same]),
        None if close is None else Report("accuracy", contract, seen, [close]),
    )


def assert_forward_batch_invariant(
    function: BatchFunction | Graph, samples: Sequence[Any], **options: Any
) -> ForwardInvarianceReport:
    """`check_batch_invariance`, but a failed report is raised, as an InvarianceError's `report`."""
    return _required(check_batch_invariance(function, samples, **options))


def assert_gradient_batch_invariant(
    function: BatchFunction | Graph, samples: Sequence[Any], **options: Any
) -> ForwardInvarianceReport:
    """The same for input gradients. Each sample holds its "upstream" gradient, and a callable
    returns the gradients itself, named "gradient of ...". By default nothing is chunked, since the
    gradients of keys and values are sums over chunks."""
    if isinstance(function, Graph):
        function = graph_function(function, input_gradients=True)
        options.setdefault("name", "Graph")
    options.setdefault("configs", build_config_matrix(chunk_size=None))
    report = check_batch_invariance(function, samples, **options)
    (result,) = report.invariance.results
    if not result.problems and not any(diff.compared for diff in result.gradients.values()):
        result.faults.append(f'no gradient was checked: name each output "{GRADIENT_OF}..."')
    return _required(report)


def _required(report: ForwardInvarianceReport) -> ForwardInvarianceReport:
    if not report.ok:
        raise InvarianceError(report)
    return report
