"""Fixtures that run python -m arena."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import arena


@pytest.fixture
def python(tmp_path):
    # Not under tmp_path, which may be too long for the name of a socket of multiprocessing's.
    temporary = tempfile.TemporaryDirectory()

    def run(*arguments, script="", **variables):
        (tmp_path / "folder").mkdir(exist_ok=True)
        (tmp_path / "folder/script.py").write_text(script)
        (tmp_path / "folder/__main__.py").write_text(script)
        paths = {"PYTHONPATH": Path(arena.__file__).parents[1], "TMPDIR": temporary.name}
        environment = os.environ | paths | variables
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60
        )

    with temporary:
        yield run
        assert not list(Path(temporary.name).glob("pinarena*"))


@pytest.fixture
def run_script(python):
    """Runs a script on the arena, with these options."""
    return lambda script, *options, **variables: python(
        "-m", "arena", *options, "folder/script.py", script=script, **variables
    )
