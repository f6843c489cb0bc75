"""Clean Python environments outside the checkout, for the scripts in this folder."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def require(condition, message):
    if not condition:
        sys.exit(f"error: {message}")


def program(name, source):
    path = shutil.which(name)
    require(path, f"this check needs {name} on PATH; it comes with {source}")
    return path


def run(*command, capture=False, **options):
    command = list(map(str, command))
    done = subprocess.run(
        command, stdout=subprocess.PIPE if capture else None, text=True, **options
    )
    require(
        done.returncode == 0,
        f"{shlex.join(command)} ended with status {done.returncode}\n{done.stdout or ''}",
    )
    return done.stdout


def project_files():
    """What a commit of the working tree would hold, relative to the root."""
    listing = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    names = run(*listing, capture=True, cwd=ROOT).split("\0")
    return {name for name in names if (ROOT / name).is_file()}


def copy_project(folder):
    for name in project_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


@contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory(prefix="pinarena-") as name:
        yield Path(name).resolve()


def conda_forge_python(prefix, version, *packages):
    """Installs a Python and these packages in the folder `prefix`, and returns its program."""
    micromamba = program("micromamba", "the mamba project, and fetches the Pythons of conda-forge")
    options = ("--quiet", "--yes", "--override-channels", "--channel", "conda-forge")
    run(micromamba, "create", *options, "--prefix", prefix, f"python={version}", *packages)
    return prefix / "bin" / "python"


class Environment:
    """A virtual environment with nothing in it, not even pip, and a folder to run in. With
    `inherit` it sees the packages of its `python`."""

    def __init__(self, scratch, name, python=sys.executable, inherit=False, **variables):
        self.folder = scratch / name
        self.prefix = self.folder / "venv"
        self.python = self.prefix / "bin" / "python"
        options = ["--system-site-packages"] if inherit else []
        run(python, "-m", "venv", "--without-pip", *options, self.prefix)
        ours = str(Path(sys.prefix) / "bin")
        path = [entry for entry in os.environ["PATH"].split(os.pathsep) if entry != ours]
        self.variables = os.environ | {
            "PATH": os.pathsep.join([str(self.python.parent), *path]),
            "TMPDIR": str(self.folder),
            "CCACHE_BASEDIR": str(scratch),  # so that ccache, if in use, serves every build here
        }
        for inherited in ("PYTHONPATH", "PINARENA_NO_SKIPS"):
            self.variables.pop(inherited, None)
        self.variables |= variables

    def call(self, *command, capture=False):
        return run(*command, capture=capture, env=self.variables, cwd=self.folder)

    def install(self, *arguments):
        pip = (sys.executable, "-m", "pip", "--python", self.python)
        self.call(*pip, "install", "--quiet", "--no-compile", *arguments)

    def use(self, *launcher):
        """Does what a new user would. Returns the line that says what ran."""
        printed = self.call(*launcher, self.python, HERE / "first_use.py", capture=True)
        print(printed, end="", flush=True)
        return printed

    def pytest(self, paths, *options):
        """The command for the checkout's tests. Run from here, they import what is installed."""
        settings = ("-c", ROOT / "pyproject.toml", "-p", "no:cacheprovider", "-q")
        return (self.python, "-m", "pytest", *settings, *options, *(ROOT / p for p in paths))
