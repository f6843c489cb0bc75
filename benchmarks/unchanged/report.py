"""The check that the contenders did the same work, and the results as Markdown tables."""

from collections.abc import Callable, Iterator, Mapping
from statistics import geometric_mean

from steps.race import Result, Results, speed_up
from steps.report import Races, Row, duration, mib, verdict
from tables import print_table

from unchanged import CONTENDERS, OURS, PEERS
from unchanged.models import CASES

BACKEND_TARGET, FIRST_STEP_TARGET = 1.5, 0.33
TOLERANCE, TOLERANCE_WITH_DROPOUT = 0.01, 0.2
"""How far two losses may differ, as a share of how far training lowered the loss."""


def check_agreement(case: str, results: Results) -> None:
    """Each contender draws other dropout masks, so with dropout only the loss in evaluation counts,
    and less strictly."""
    (first, expected), *others = ((name, result.outputs) for name, result in results.items())
    fall = expected[0] - expected[-2]
    if not fall > 0:
        raise SystemExit(f"{case}: the loss of {first} does not fall: {expected}")
    drops_out = CASES[case].drops_out
    start, tolerance = (-1, TOLERANCE_WITH_DROPOUT) if drops_out else (0, TOLERANCE)
    for name, losses in others:
        if not abs(losses - expected)[start:].max() <= tolerance * fall:
            raise SystemExit(f"{case}: {name} gives {losses}, but {first} gives {expected}")


def over_best_peer(name: str, results: Results) -> float | None:
    if name not in results:
        return None
    return min((speed_up(results[name], results[p]) for p in PEERS if p in results), default=None)


def _cells(value: float | None, target: float | None, at_least: bool = True) -> Row:
    return ("", "") if value is None else verdict(value, target, "x", at_least)


def _speed_ups(races: Races) -> Iterator[Row]:
    small = []
    for case, results in races.items():
        backend = over_best_peer("backend", results)
        step = _cells(over_best_peer("step", results), CASES[case].target)
        yield case, *step, *_cells(backend, None)
        if backend and CASES[case].small:
            small.append(backend)
    if small:
        whole = len(small) == sum(case.small for case in CASES.values())
        cells = _cells(geometric_mean(small), BACKEND_TARGET if whole else None)
        yield f"geometric mean of {len(small)} small ones", "", "", *cells


def print_races(races: Races, not_cold: Mapping[str, str]) -> None:
    """`not_cold` says, by case, why Inductor's first step was no compilation from nothing."""
    ran = [name for name in CONTENDERS if any(name in results for results in races.values())]
    header = ["model", *(CONTENDERS[name] for name in ran)]

    def rows(cell: Callable[[Result], str], more: Callable[[str], Row]) -> Iterator[Row]:
        for case, results in races.items():
            yield case, *(cell(results[n]) if n in results else "" for n in ran), *more(case)

    def first_steps(case: str) -> Row:
        results = races[case]
        if "inductor" not in results:
            return [""] * 4
        if case in not_cold:
            return [not_cold[case], ""] * 2
        theirs = results["inductor"].first_step
        shares = (results[n].first_step / theirs if n in results else None for n in OURS)
        return [cell for share in shares for cell in _cells(share, FIRST_STEP_TARGET, False)]

    def memory(case: str) -> Row:
        ours, theirs = map(races[case].get, ("step", "eager"))
        share = ours.memory["process"] / theirs.memory["process"] if ours and theirs else None
        return _cells(share, None if CASES[case].small else 1, False)

    print_table(
        "One step: the median of the rounds, ± half the distance between their quartiles",
        header,
        rows(lambda r: f"{duration(r.seconds)} ± {r.spread:.0%}", lambda _: ()),
    )
    print_table(
        "Speed-ups over the better of the peers that ran: the median of the rounds' ratios",
        ["model", "compile_step", "target", "the backend", "target"],
        _speed_ups(races),
    )
    print_table(
        "Seconds to the end of the first step, with tracing and compiling but no imports",
        [*header, "compile_step over Inductor", "target", "the backend over Inductor", "target"],
        rows(lambda r: f"{r.first_step:.2f}", first_steps),
    )
    print_table(
        "Peak growth of the process in MiB, with weights, optimizer state and any compiler",
        [*header, "compile_step over eager", "target"],
        rows(lambda r: mib(r.memory["process"]), memory),
    )
    print_table(
        "Loss at the first step, at the last that is checked, and in evaluation after it",
        header,
        rows(lambda r: ", ".join(f"{x:.4f}" for x in r.outputs[[0, -2, -1]]), lambda _: ()),
    )
