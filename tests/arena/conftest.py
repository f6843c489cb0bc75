"""Fixtures that run python -m arena."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import arena


@pytest.fixture
def python(tmp_path):
    def run(*arguments, script="", **variables):
        (tmp_path / "folder").mkdir(exist_ok=True)
        (tmp_path / "folder/script.py").write_text(script)
        (tmp_path / "folder/__main__.py").write_text(script)
        (tmp_path / "tmp").mkdir(exist_ok=True)
        paths = {"PYTHONPATH": Path(arena.__file__).parents[1], "TMPDIR": tmp_path / "tmp"}
        environment = os.environ | paths | variables
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60
        )

    yield run
    assert not list(tmp_path.glob("tmp/pinarena*"))


@pytest.fixture
def launch(python):
    """Runs a script on the arena, with these options."""
    return lambda script, *options, **variables: python(
        "-m", "arena", *options, "folder/script.py", script=script, **variables
    )
