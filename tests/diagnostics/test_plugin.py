"""The `poisoned_arena` fixture, in a pytest of its own."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np

import arena

TESTS = """
import pytest

@pytest.fixture
def tidy(poisoned_arena):
    with poisoned_arena.pinned(poisoned_arena.alloc(64)):
        yield

@pytest.fixture
def untidy(poisoned_arena):
    poisoned_arena.pin(poisoned_arena.alloc(64, "of the fixture"))

def test_balanced(poisoned_arena, tidy):
    cycle = [poisoned_arena.hold(poisoned_arena.alloc(64))]
    cycle.append(cycle)

def test_leaks(poisoned_arena):
    poisoned_arena.pin(poisoned_arena.empty(8, label="forgotten"))

def test_fails_by_itself(poisoned_arena):
    poisoned_arena.pin(poisoned_arena.alloc(64, "beside the point"))
    raise KeyError

def test_fixture_leaks(untidy):
    pass

def test_has_no_arena():
    pass
"""


def test_the_fixture_poisons(poisoned_arena):
    assert np.isnan(poisoned_arena.empty(4)).all()


def test_a_leaked_pin_fails_its_test_through_the_entry_point(tmp_path):
    """The project's metadata is put on the path, as installing it would do."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ((name, module),) = project["entry-points"]["pytest11"].items()
    metadata = tmp_path / "pinarena-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: pinarena\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[pytest11]\n{name} = {module}\n")
    (tmp_path / "test_user.py").write_text(TESTS)

    output = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-rfE", "--tb=line"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(arena.__file__).parents[1])},
        capture_output=True,
        text=True,
    ).stdout
    assert re.search(r"2 failed, 3 passed, (\d warnings?, )?1 error", output), output
    assert "FAILED test_user.py::test_leaks" in output and "test_user.py:18" in output
    assert "ERROR test_user.py::test_fixture_leaks" in output
    assert "forgotten" in output and "beside the point" not in output
