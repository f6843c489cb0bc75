import os
import subprocess
import sys

import pytest

import graph
from graph.engines.native import settings
from graph.engines.native.settings import cgroup_cpus, physical_cores


def provenance_with(prelude="", **environment):
    code = f"{prelude}\nimport graph; print(*map(graph.provenance().get, ('isa', 'threads')))"
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    return done.stdout.strip() or done.stderr


def test_the_environment_chooses_isa_and_threads():
    assert provenance_with(PINARENA_ISA="generic", PINARENA_NUM_THREADS="5") == "generic 5"
    assert "'sve9' is not available" in provenance_with(PINARENA_ISA="sve9")
    assert "PINARENA_NUM_THREADS" in provenance_with(PINARENA_NUM_THREADS="many")


def test_the_default_follows_affinity():
    one_cpu = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert provenance_with(one_cpu, PINARENA_NUM_THREADS="").endswith(" 1")


@pytest.mark.parametrize(
    ("siblings", "allowed", "quota", "threads"),
    [
        (["0,2", "1,3", "0,2", "1,3"], {0, 1, 2, 3}, 9, 2),
        (["0,2", "1,3", "0,2", "1,3"], {0, 2}, 9, 1),
        (["0,2", "1,3", "0,2", "1,3"], {2, 3}, 9, 2),
        (["0-1", "0-1", "2", "3"], {0, 1, 2, 3}, 9, 3),  # two kinds of core
        (["0-1", "0-1", "2", "3"], {0, 1, 2, 3}, 2.5, 2),
        ([], {0, 1, 2}, 9, 3),
    ],
)
def test_the_default_counts_physical_cores(
    tmp_path, monkeypatch, siblings, allowed, quota, threads
):
    for cpu, text in enumerate(siblings):
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(text + "\n")
    monkeypatch.delenv("PINARENA_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: allowed)
    monkeypatch.setattr(settings, "physical_cores", lambda cpus: physical_cores(cpus, tmp_path))
    monkeypatch.setattr(settings, "cgroup_cpus", lambda: quota)
    assert settings._default_threads() == threads


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "100"}


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        ("0::/my job: 1", {"my job: 1/cpu.max": "200000 100000"}, 2),
        ("0::/caf\udce9", {"caf\udce9/cpu.max": "200000 100000"}, 2),
        ("3:cpu,cpuacct:/a", v1_quota("cpu,cpuacct/a", 300), 3),
        ("3:cpuacct,cpu:/a", v1_quota("cpu,cpuacct/a", 300), 3),
        ("4:cpuset:/b\n3:cpuacct,cpu:/a b", v1_quota("cpu/a b", 300) | v1_quota("cpu/b", 100), 3),
        ("3:cpuacct,cpu:/docker/abc", v1_quota("cpu,cpuacct", 50), 0.5),
        ("3:cpu:/", v1_quota("cpu", -1), float("inf")),
    ],
)
def test_cgroup_quotas(tmp_path, groups, files, cpus):
    for name, text in {**files, "groups": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(os.fsencode(text + "\n"))
    assert cgroup_cpus(tmp_path, tmp_path / "groups") == cpus


@pytest.mark.parametrize("count", [0, -1, 1.5, 10**6, None])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises(graph.GraphError, match="whole number"):
        graph.set_num_threads(count)
