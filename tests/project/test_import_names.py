"""When something else has the name `arena` or `graph`, the error says where, and what to do."""

import shutil
import tomllib

import pytest
from support.processes import ROOT, python

ENTRY_POINTS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"][
    "entry-points"
]
BACKEND = ENTRY_POINTS["torch_dynamo_backends"]["pinarena"].partition(":")[0]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")


def install(site, distribution, files):
    """As pip would, over whatever is there."""
    info = f"{distribution}-1.dist-info"
    write(site, files | {f"{info}/METADATA": f"Name: {distribution}\nVersion: 1\n"})
    write(site, {f"{info}/RECORD": "".join(f"{name},,\n" for name in files)})


@pytest.fixture
def site(tmp_path):
    """The part of an installed pinarena that runs up to the failure."""
    install(
        site := tmp_path / "site", "pinarena", {"arena/__init__.py": "", "graph/__init__.py": ""}
    )
    for package in ("arena", "graph"):
        shutil.copy(ROOT / package / "__init__.py", site / package)
    shutil.copytree(ROOT / "_pinarena", site / "_pinarena")
    write(site, {"graph/nn.py": "from arena import Arena"})
    return site


def error_of(statement, folder, site):
    """Under -S no editable install can answer for the names."""
    done = python("-S", "-c", statement, cwd=folder, PYTHONPATH=str(site))
    assert done.stderr.count("Traceback") == 1, done.stderr
    last = done.stderr.splitlines()[-1]
    assert last.startswith("ImportError: pinarena cannot import its package"), done.stderr
    return last


@pytest.mark.parametrize(
    ("statement", "file", "text", "named"),
    [
        ("import graph", "arena.py", "", "arena.py"),
        ("import graph", "arena.py", "raise KeyError", "arena.py"),
        ("import graph", "arena/__init__.py", "", "arena"),
        (f"import {BACKEND}", "graph.py", "", "graph.py"),
        (f"import {BACKEND}", "arena.py", "", "arena.py"),
    ],
)
def test_a_file_of_the_users_own(tmp_path, site, statement, file, text, named):
    write(work := tmp_path / "work", {file: text})
    assert f"Python finds {work / named} first. Rename it" in error_of(statement, work, site)


def test_a_distribution_earlier_on_the_path(tmp_path, site):
    install(other := tmp_path / "other", "stadium", {"arena/__init__.py": ""})
    error = error_of("import graph", other, site)
    assert f"{other}/arena/__init__.py of stadium first. Uninstall that" in error


@pytest.mark.parametrize(
    ("statement", "file"),
    [
        ("import graph", "arena/__init__.py"),
        ("import arena", "arena/core.py"),
        (f"import {BACKEND}", "graph/__init__.py"),
    ],
)
def test_a_distribution_in_the_same_folder(tmp_path, site, statement, file):
    install(site, "stadium", {file: ""})
    error = error_of(statement, tmp_path, site)
    assert f"stadium was installed into the same folder, {(site / file).parent}," in error


def test_what_uninstalling_the_other_distribution_leaves(tmp_path, site):
    (site / "arena/__init__.py").unlink()
    assert f"{site}/arena has no __init__.py" in error_of("import graph", tmp_path, site)


def test_a_checkout_that_was_not_built(tmp_path, site):
    assert f"{site}/arena has no compiled modules" in error_of("import graph", tmp_path, site)


def test_any_other_failure_stays_as_it_is(tmp_path, site):
    write(site, {"arena/_shim.py": "import absent"})
    done = python("-S", "-c", "import graph", cwd=tmp_path, PYTHONPATH=str(site))
    assert done.stderr.endswith("ModuleNotFoundError: No module named 'absent'\n")


def test_pytest_runs_a_project_that_has_its_own_arena(tmp_path):
    (plugin,) = ENTRY_POINTS["pytest11"].values()
    tests = "import arena\ndef test_own(): assert arena.SEATS\ndef test_ours(poisoned_arena): pass"
    write(tmp_path, {"arena.py": "SEATS = 9", "test_seats.py": tests})
    # PYTHONPATH reads no .pth file, so this pytest too is rid of an editable install.
    paths = f"{ROOT}:{pytest.__path__[0]}/.."
    options = {"cwd": tmp_path, "PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    printed = python("-S", "-P", "-m", "pytest", "-q", "-p", plugin, **options).stdout
    assert "1 passed, 1 error" in printed, printed
    assert f"Python finds {tmp_path}/arena.py first" in printed
