"""The step benchmark compares fairly: by rounds, on new shapes, and with the commit it names."""

from importlib import import_module
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from support.processes import ROOT, python


@pytest.fixture
def part(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return lambda name: import_module(f"steps.{name}")


def test_a_speed_up_is_the_median_of_the_rounds_ratios(part):
    race = part("race")
    ours, theirs = (race.Result(0, np.empty(0), rounds) for rounds in ([1, 2, 4], [2, 10, 8]))
    assert race.speed_up(ours, theirs) == 2
    assert theirs.seconds / ours.seconds == 4


def test_each_contender_takes_each_place(part):
    orders = ["".join(part("race").rotated("abc", index)) for index in range(4)]
    assert orders == ["abc", "bca", "cab", "abc"]


def test_the_loops_over_shapes(part):
    workloads = part("workloads").WORKLOADS
    shapes = [x.shape for x, _ in workloads["new-shapes"].stream(np.asarray)]
    assert len(set(shapes)) == len(shapes) == workloads["new-shapes"].most_steps() > 5000
    drawn = islice(workloads["300-shapes"].stream(np.asarray), 5000)
    assert len({x.shape for x, _ in drawn}) == 300


def test_an_older_commit_sits_out_a_workload_that_it_cannot_run(part, monkeypatch):
    trial = SimpleNamespace(commit=ROOT, workload=part("workloads").WORKLOADS["pinn"])
    assert part("workers").Trial.can_run(trial)
    monkeypatch.delattr("graph.ops.grad")
    assert not part("workers").Trial.can_run(trial)


def test_the_model_of_many_cores_schedules_as_the_pool_does(part):
    model = import_module("pool_model")

    def launch(serial, threads, tasks):
        return model.Timing("", serial, [model.Job(threads, tasks)])

    def path(it, cores):
        return pytest.approx(model.critical_path(it, cores), abs=1e-4)

    assert path(launch(1, 4, [2] * 8), 16) == 5
    assert path(launch(0, 2, [5, 1, 1, 1, 1, 1]), 2) == 5  # the second thread steals two
    serial, shared = model.Timing("", 2, []), launch(0, 2, [1] * 6)
    assert path(launch(0, 2, [serial, shared]), 2) == 4  # the first thread helps with two


def test_the_model_of_many_cores_gets_every_task_of_a_step(part):
    recorder = import_module("cores").Recorder("mlp-mnist", 16)
    recorder.record()
    timings = recorder.timings()
    jobs = [job for it in timings for job in it.jobs]
    assert max(job.threads for job in jobs) == 16
    assert all(len(job.tasks) >= job.threads and min(job.tasks) >= 0 for job in jobs)
    assert min(it.serial for it in timings) >= 0


def test_a_tiny_gpt_in_bfloat16_ends_within_2_percent_of_float32(part):
    sides = "pinarena float32", "pinarena bfloat16"
    losses = import_module("dtypes.learning").held_out_losses(sides, steps=200, width=32)
    untrained, wide, narrow = losses.values()
    assert wide < 0.6 * untrained and narrow != wide and abs(narrow / wide - 1) < 0.02


def in_a_worker(folder, code):
    """Runs code where a worker starts: with the benchmark's script imported."""
    start = "import sys, pathlib, train_step; from steps.commits import *"
    script = f"{start}; folder = pathlib.Path(sys.argv[1]); {code}"
    return python("-c", script, folder, cwd=ROOT / "benchmarks")


def test_an_older_commit_hides_the_installed_packages(tmp_path):
    (tmp_path / "graph").mkdir()
    (tmp_path / "graph/__init__.py").write_text("print('older')")
    done = in_a_worker(tmp_path, "import_from(folder); import graph; check_imported_from(folder)")
    assert (done.returncode, done.stdout) == (0, "older\n"), done.stderr
    done = in_a_worker(tmp_path, "import_from(folder); import graph.executor")
    assert "No module named 'graph.executor'" in done.stderr


def test_a_module_of_the_working_tree_in_the_older_process_is_found(tmp_path):
    done = in_a_worker(tmp_path, "import arena; import_from(folder); check_imported_from(folder)")
    assert done.returncode == 1
    assert f"and not from {tmp_path}" in done.stderr
