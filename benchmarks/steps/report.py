"""The results as Markdown tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median

from tables import print_table

from steps.race import Result, Results, median_ratio, over_best_peer, speed_up
from steps.workers import CHECKED_STEPS, FRAMEWORKS, OLDER, PEERS
from steps.workloads import FIRST_RELEASE, WORKLOADS, ChangingShapes

Races = Mapping[str, Results]  # by workload
Starts = Mapping[str, Mapping[str, Sequence[float]]]  # first steps, by workload and framework
Row = Sequence[str]


def mib(nbytes: float) -> str:
    return f"{nbytes / 2**20:.1f}" if nbytes >= 2**20 else f"{nbytes / 2**20:.2f}"


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def verdict(value: float, target: float | None, unit: str, at_least: bool = True) -> Row:
    """The cells for a figure and for its target."""
    if target is None:
        return f"{value:.2f}{unit}", ""
    met = value >= target if at_least else value <= target
    bound = f"{'≥' if at_least else '≤'} {target:g}{unit}"
    return f"{value:.2f}{unit}", f"{bound}: {'met' if met else 'MISSED'}"


def print_by_framework(title: str, races: Races, cell: Callable[[str, Result], str]) -> None:
    ran = [name for name in FRAMEWORKS if any(name in race for race in races.values())]
    rows = [
        [workload, *(cell(workload, race[name]) if name in race else "" for name in ran)]
        for workload, race in races.items()
    ]
    if rows:
        print_table(title, ["workload", *(FRAMEWORKS[name].label for name in ran)], rows)


def _speed_ups(name: str, results: Results) -> Row:
    def cells(ratio: float | None, target: float | None) -> Row:
        return ("", "") if ratio is None else verdict(ratio, target, "x")

    workload = WORKLOADS[name]
    eager, compiled, torch = map(results.get, ("pinarena-eager", "pinarena", "torch"))
    eager_gain, gain = (speed_up(it, torch) if it and torch else None for it in (eager, compiled))
    best = over_best_peer(compiled, results) if compiled else None
    return (
        name,
        *cells(eager_gain, workload.eager_target),
        *cells(gain, None if workload.trains else workload.compiled_target),
        *cells(best, workload.compiled_target if workload.trains else None),
    )


def _plan(name: str, results: Results) -> Row:
    ours = results["pinarena"].memory
    theirs = results["torch"].memory["peak"] if "torch" in results else None
    beyond_state = ours["process"] - 3 * WORKLOADS[name].weight_bytes()
    return (
        name,
        *map(mib, (ours["peak"], ours["lower_bound"], beyond_state)),
        mib(theirs) if theirs else "",
        f"{ours['peak'] / theirs:.2f}x" if theirs else "",
    )


def _gpt_mid_targets(results: Results) -> Iterator[Row]:
    ours = results["pinarena"]
    peak = ours.memory["peak"]
    yield "time to the end of the first step", *verdict(ours.first_step, 0.5, " s", False)
    yield "plan over its lower bound", *verdict(peak / ours.memory["lower_bound"], 1.05, "x", False)
    if "torch" in results:
        share = peak / results["torch"].memory["peak"]
        yield "plan over PyTorch's peak", *verdict(share, 0.7, "x", False)


def has_one_step(workload: str) -> bool:
    """Whether it trains on a single shape, so that its step has one size and one plan."""
    return WORKLOADS[workload].trains and not isinstance(WORKLOADS[workload], ChangingShapes)


def print_times(races: Races) -> None:
    print_by_framework(
        "One step: the median of the rounds, ± half the distance between their quartiles",
        races,
        lambda _, r: f"{duration(r.seconds)} ± {r.spread:.0%}",
    )


def print_first_steps(races: Races) -> None:
    print_by_framework(
        f"Loss at steps 1 and {CHECKED_STEPS}, from the same weights",
        {name: results for name, results in races.items() if has_one_step(name)},
        lambda _, r: f"{r.outputs[0]:.4f}, {r.outputs[CHECKED_STEPS - 1]:.4f}",
    )
    print_by_framework(
        "Seconds to build, compile and take the first step, with imports left out",
        races,
        lambda _, r: f"{r.first_step:.3f}",
    )


def print_races(races: Races, peak_gflops: float) -> None:
    trained = {name: results for name, results in races.items() if has_one_step(name)}
    print_times(races)
    if any(name in results for results in races.values() for name in PEERS):
        header = ["workload", "eager over PyTorch", "target", "compiled over PyTorch", "target"]
        print_table(
            "Speed-ups: the median of the rounds' ratios. PyTorch's rollout has `inference_mode`",
            [*header, "compiled over the best peer", "target"],
            [_speed_ups(name, results) for name, results in races.items()],
        )
    print_by_framework(
        f"Share of the measured FMA peak, {peak_gflops:.0f} GFLOP/s",
        trained,
        lambda name, r: f"{WORKLOADS[name].model.flops() / r.seconds / 1e9 / peak_gflops:.0%}",
    )
    print_first_steps(races)
    print_by_framework(
        "Peak growth of the process in MiB, with weights, optimizer state and any compiler",
        trained,
        lambda _, r: mib(r.memory["process"]),
    )
    planned = {name: results for name, results in trained.items() if "pinarena" in results}
    if planned:
        print_table(
            "MiB of activations, gradients and scratch. `process` is the growth above, less the "
            "weights and AdamW's moments; PyTorch eager's is by its profiler",
            ["workload", "plan", "lower bound", "process", "PyTorch", "plan over PyTorch"],
            [_plan(name, results) for name, results in planned.items()],
        )
    if "gpt-mid" in planned:
        header = ["gpt-mid", "measured", "target"]
        print_table("Start-up and memory", header, _gpt_mid_targets(planned["gpt-mid"]))


def print_beside_older(revision: str, races: Races, starts: Starts) -> None:
    """Each figure is followed by the older commit's, in brackets."""
    header = ["workload", "speed-up", "target", "over PyTorch eager", "first step"]
    header += ["first step's speed-up", "peak MiB, first steps", "peak MiB, whole run"]

    def row(name: str, ours: str, older: str) -> Row:
        now, then, torch = races[name][ours], races[name][older], races[name].get("torch")
        first_now, first_then = starts[name][ours], starts[name][older]
        has_target = ours == "pinarena" and revision.startswith(FIRST_RELEASE)
        target = WORKLOADS[name].release_target if has_target else None
        return (
            name,
            *verdict(speed_up(now, then), target, "x"),
            f"{speed_up(now, torch):.2f}x ({speed_up(then, torch):.2f}x)" if torch else "",
            f"{duration(median(first_now))} ({duration(median(first_then))})",
            f"{median_ratio(first_then, first_now):.2f}x",
            *(f"{mib(now.memory[key])} ({mib(then.memory[key])})" for key in ("process", "run")),
        )

    for ours, older in OLDER.items():
        if rows := [row(name, ours, older) for name in races if older in races[name]]:
            title = f"{FRAMEWORKS[ours].label} beside {revision}, whose figures are in brackets"
            print_table(title, header, rows)
