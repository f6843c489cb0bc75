"""The results as Markdown tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from tables import print_table

from steps.race import Result, Results, best_peer
from steps.workers import CHECKED_STEPS, FRAMEWORKS
from steps.workloads import WORKLOADS

Races = Mapping[str, Results]  # by workload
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


def _by_framework(title: str, races: Races, cell: Callable[[str, Result], str]) -> None:
    if races:
        labels = [FRAMEWORKS[name].label for name in next(iter(races.values()))]
        rows = [[name, *(cell(name, r) for r in race.values())] for name, race in races.items()]
        print_table(title, ["workload", *labels], rows)


def _speed_ups(name: str, results: Results) -> Row:
    def cells(ours: str, theirs: float | None, target: float | None) -> Row:
        if ours not in results or theirs is None:
            return "", ""
        return verdict(theirs / results[ours].seconds, target, "x")

    workload = WORKLOADS[name]
    torch = results["torch"].seconds if "torch" in results else None
    rival = best_peer(results) if workload.trains else torch
    compiled = cells("pinarena", rival, workload.compiled_target)
    return name, *compiled, *cells("pinarena-eager", torch, workload.eager_target)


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


def print_times(races: Races) -> None:
    _by_framework(
        "One step: the median of the rounds, ± half the distance between their quartiles",
        races,
        lambda _, r: f"{duration(r.seconds)} ± {r.spread:.0%}",
    )


def print_races(races: Races, peak_gflops: float) -> None:
    trained = {name: results for name, results in races.items() if WORKLOADS[name].trains}
    print_times(races)
    if any(map(best_peer, races.values())):
        print_table(
            "Speed-ups. The rollout's are both over PyTorch under `inference_mode`",
            ["workload", "compiled over the best peer", "target", "eager over PyTorch", "target"],
            [_speed_ups(name, results) for name, results in races.items()],
        )
    _by_framework(
        f"Share of the measured FMA peak, {peak_gflops:.0f} GFLOP/s",
        trained,
        lambda name, r: f"{WORKLOADS[name].model.flops() / r.seconds / 1e9 / peak_gflops:.0%}",
    )
    _by_framework(
        f"Loss at steps 1 and {CHECKED_STEPS}, from the same weights",
        trained,
        lambda _, r: f"{r.outputs[0]:.4f}, {r.outputs[-1]:.4f}",
    )
    _by_framework(
        "Seconds to build, compile and take the first step, with imports left out",
        races,
        lambda _, r: f"{r.first_step:.3f}",
    )
    _by_framework(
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
