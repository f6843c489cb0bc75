"""The benchmark on a GPU: training steps beside PyTorch, and the arena beside CuPy's pool."""

import sys
from collections.abc import Sequence

from tables import print_table

from arena import Arena
from graph import Builder
from steps import race
from steps.commits import ROOT
from steps.report import (
    Races,
    duration,
    mib,
    print_by_framework,
    print_first_steps,
    print_times,
    verdict,
)
from steps.workers import FRAMEWORKS, Failure, Trial
from steps.workloads import WORKLOADS

REPORTS = ROOT / "reports"
OURS = "pinarena-cuda"
PEERS = [name for name, it in FRAMEWORKS.items() if it.module == "on_torch_cuda"]
OVER_EAGER, OVER_A_GRAPH = {"mlp-small": 3, "gpt-tiny": 3}, {"gpt-mid": 1}
"""The speed-ups that a compiled step aims for."""
METHOD = """\
Every contender is warm, and takes batches that are on the GPU already. pinarena waits for the loss
of every step, and PyTorch only for the last of a turn. pinarena never uses TF32."""


def describe_gpu() -> str:
    try:
        b = Builder(Arena("1MiB", device="cuda"), "cuda")
    except RuntimeError as error:
        raise SystemExit(str(error)) from None
    facts = b.build(b.input("x") + 1).compile().provenance()
    if facts["device"] == "emulated":
        raise SystemExit("this GPU is emulated, so its times would say nothing about a real one")
    return f"{facts['device']}, {facts['isa']}"


def describe_pytorch() -> str:
    import torch

    if torch.version.cuda is None:
        raise SystemExit(
            f"PyTorch {torch.__version__} is a CPU build, and pip takes it to meet the pin of the "
            f"`bench` extra. Install a CUDA build of that version for {sys.executable}, as "
            f"PyTorch's own instructions say, or leave it out with --frameworks {OURS}"
        )
    if not torch.cuda.is_available():
        raise SystemExit(
            f"PyTorch {torch.__version__} sees no GPU: it needs a driver for CUDA "
            f"{torch.version.cuda}"
        )
    return f"torch {torch.__version__} for CUDA {torch.version.cuda}"


def print_speed_ups(races: Races, peers: Sequence[str]) -> None:
    def cell(name: str, peer: str) -> str:
        aims = OVER_A_GRAPH if FRAMEWORKS[peer].compiled else OVER_EAGER
        speed_up = race.speed_up(races[name][OURS], races[name][peer])
        figure, aim = verdict(speed_up, aims.get(name), "x")
        return f"{figure} ({aim})" if aim else figure

    print_table(
        "The speed-up of our compiled step over each peer: the median of the rounds' ratios",
        ["workload", *(FRAMEWORKS[peer].label for peer in peers)],
        [[name, *(cell(name, peer) for peer in peers)] for name in races],
    )


def print_races(races: Races, frameworks: Sequence[str]) -> None:
    print_times(races)
    peers = [name for name in PEERS if name in frameworks]
    if races and peers and OURS in frameworks:
        print_speed_ups(races, peers)
    print_first_steps(races)
    print_by_framework(
        "MiB of activations, gradients and scratch: our plan, and the peak of PyTorch's allocator",
        races,
        lambda _, r: mib(r.memory["peak"]) if "peak" in r.memory else "",
    )


def run(cases: Sequence[str], frameworks: Sequence[str], rounds: int, turn: float) -> None:
    """A workload that fails stops no other, so that one run shows all."""
    machine = describe_gpu()
    if not set(PEERS).isdisjoint(frameworks):
        machine += f", {describe_pytorch()}"
    print(machine, METHOD, sep="\n", flush=True)
    REPORTS.mkdir(exist_ok=True)
    races, failures = {}, []
    for name in (name for name in WORKLOADS if name in cases):
        try:
            with race.ready_workers(name, frameworks) as workers:
                races[name] = results = race.run(name, workers, rounds, turn)
                times = [f"{key} {duration(it.seconds)}" for key, it in results.items()]
                print(f"{name}: {', '.join(times)}", file=sys.stderr)
                for framework, worker in workers.items():
                    if table := worker.ask(Trial.profile):
                        path = REPORTS / f"profile-{name}-{framework}.txt"
                        path.write_text(f"{machine}\n{table}\n", "utf-8")
        except Failure as failure:
            failures.append(str(failure))
            print(failure, file=sys.stderr)
    print_races(races, frameworks)
    if "pool" in cases:
        from steps.cupy_pool import print_beside_the_pool

        print_beside_the_pool(rounds)
    if failures:
        raise SystemExit("\n".join(failures))
