"""Very short runs of the code of `make soak`, and proof that its checks can fail."""

import os
import pkgutil
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
from soak import fault_models, faults, fuzzing, graph_faults, graph_loops, large, leaks
from support.processes import ROOT

from arena import Arena
from graph.core.saver import SavedTensors


@pytest.mark.parametrize("make", [graph_loops.Uncompiled, graph_loops.Compiled])
def test_a_loop_runs_in_every_mode(make, tmp_path):
    loop = make(tmp_path)
    for count in range(100):
        loop.step(count, *leaks.turn(count, 5000))
    leaks.assert_clean(loop.arena)
    assert loop.arena.stats().high_water > 0


def test_a_round_has_more_shapes_than_a_cache_has_plans():
    shapes, modes = map(set, zip(*[leaks.turn(index, 1000) for index in range(1000)]))
    assert len(shapes) > leaks.cache.MAX_PLANS + 1
    assert modes == {*range(leaks.MODES)}


def test_each_kind_of_leak_is_found():
    arena, kept = Arena(), []

    def leak(files):
        leaks.plant_leak()
        kept.append(arena.alloc(8))
        if len(kept) == 1:
            files.enter_context(open(os.devnull))  # noqa: SIM115

    with ExitStack() as files:
        samples = [leaks.usage(arena)]
        loop = SimpleNamespace(arena=arena, step=lambda *_: None)
        samples.append(leaks.run_round(loop, 0, 20_000, partial(leak, files)))
    found = leaks.leaking(leaks.growth_per_step(samples, 20_000))
    assert {*found} >= {"malloc_bytes", "python_blocks", "arena_high_water", "open_files"}
    assert not leaks.leaking(leaks.growth_per_step([samples[0], samples[1], samples[0]], 1))


@pytest.mark.slow
def test_the_first_fault_of_some_paths():
    names = [it for it in graph_faults.cpu_paths() if "," not in it or it.startswith("updates and")]
    assert all(graph_faults.on_the_cpu(names, stride=1000).values())


def test_a_sweep_finds_a_write_that_is_not_undone(monkeypatch):
    monkeypatch.setattr(SavedTensors, "roll_back", lambda self: None)
    run = partial(graph_faults.Run, fault_models.cached, "compiled")
    with faults.injecting(), pytest.raises(AssertionError, match="changed the state"):
        faults.sweep(run, faults.NODES, first_step=False)


def test_a_checkpoint_that_fails_as_it_runs_again_keeps_no_block():
    run = partial(graph_faults.Run, fault_models.checkpoints, "replayed")
    with faults.injecting():
        assert faults.sweep(run, faults.NODES, first_step=True) > 20


def test_the_other_parts_run(capsys):
    fuzzing.graphs(count=1)
    large.large(rows=7)
    assert capsys.readouterr().out == "1 random graphs\nan array of 7,168 elements\n"


def test_every_part_exists():
    for part in pkgutil.resolve_name("soak.__main__:PARTS").values():
        module, name = part.split(":")
        assert f"\ndef {name}(" in (ROOT / "tests" / f"{module.replace('.', '/')}.py").read_text()


@pytest.mark.slow
def test_every_case_of_the_growth_benchmark_runs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from growth import memory
    from tenfold import blocks, graphs

    for name, (case, _, unit) in (blocks.CASES | graphs.CASES).items():
        case(arena := Arena(), 12 if unit == "layers" else 4)()
        assert arena.stats().high_water or name in ("build a graph", "find the least budget")
    assert memory(blocks.churn, 1000) > 5 * memory(blocks.churn, 100)
