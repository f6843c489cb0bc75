import os
import subprocess
import sys

import pytest

import graph
from graph.engines.settings import cgroup_cpus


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
    ("groups", "files", "cpus"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        (
            "3:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "300", "cpu,cpuacct/a/cpu.cfs_period_us": "100"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, float("inf")),
    ],
)
def test_cgroup_quotas(tmp_path, groups, files, cpus):
    for name, text in {**files, "groups": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_cpus(tmp_path, tmp_path / "groups") == cpus


@pytest.mark.parametrize("count", [0, -1, 1.5, 10**6, None])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises(graph.GraphError, match="whole number"):
        graph.set_num_threads(count)
