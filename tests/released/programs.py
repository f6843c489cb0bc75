"""The examples and the manual's code blocks of release 0.1 run unchanged on this tree.

They come from git's history, so `make test-released` runs this file and `make test` does not.
`make test-released-quick` leaves out what is marked `slow`. The manual's blocks that are not run
are those that install, and those of adding-an-op.md that are patches to that release's own source.
"""

import io
import os
import re
import shlex
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest
from support.processes import ROOT

RELEASE = "f9ced0e"
slow = pytest.mark.slow


def archive():
    paths = "README.md Makefile pyproject.toml mk docs examples tests/project benchmarks"
    done = subprocess.run(
        ("git", "archive", RELEASE, *paths.split()), cwd=ROOT, capture_output=True
    )
    if done.returncode:
        pytest.exit(
            f"this check needs commit {RELEASE} in git's history. Run it in a clone, after "
            f"`git fetch --unshallow` if that is shallow. git says: {done.stderr.decode()}",
            returncode=1,
        )
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as tar:
        return {it.name: tar.extractfile(it).read() for it in tar if it.isfile()}


FILES = archive()


def text(name):
    return FILES[name].decode()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text(page), re.S | re.M)


PAGES = [name for name in FILES if name.endswith(".md")]


@pytest.fixture
def run(tmp_path):
    """Runs a shell command in a folder that has the release's examples and today's C sources."""
    for name in FILES:
        if name.startswith("examples/"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(FILES[name])
    (tmp_path / "csrc").symlink_to(ROOT / "csrc")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def run(command):
        options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "timeout": 1800}
        done = subprocess.run(("bash", "-ec", command), capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


# ---- The manual ----


@pytest.mark.parametrize("page", [it for it in PAGES if blocks(it, "python")])
def test_the_python_of_a_page(page, run, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    run("python page.py")


@pytest.mark.parametrize("way", ["sh", pytest.param("cmake", marks=slow)])
def test_the_c_of_the_embedding_page(way, run, tmp_path):
    (code,), (recipe,) = blocks("docs/embedding.md", "c"), blocks("docs/embedding.md", way)
    include, _, statements = code.partition("\n")
    (tmp_path / "program.c").write_text(f"{include}\nint main(void) {{{statements}}}\n")
    if way == "sh":
        run(f"{recipe}\n./a.out")
    else:
        (tmp_path / "pinarena").symlink_to(ROOT)
        start = "cmake_minimum_required(VERSION 3.20)\nproject(mine C)\n"
        start += "add_executable(my_program program.c)\n"
        (tmp_path / "CMakeLists.txt").write_text(start + recipe)
        run("cmake -S . -B build -G Ninja && cmake --build build && build/my_program")


@slow
def test_the_command_lines_of_the_training_page(run, tmp_path):
    finetune, ranks = blocks("docs/training.md", "sh")
    (tmp_path / "my.txt").write_text("".join(map(text, PAGES)), "utf-8")
    command = f"{finetune.strip()} --tokens 5 --steps 2"  # the last --steps counts
    assert run(f"{command} --stop-after 1").startswith("The")
    assert "after 1 updates\nThe" in run(command)
    (tmp_path / "finetuned.safetensors").unlink()  # pytest keeps its folders, and this is 830 MiB
    assert "2 ranks hold the same weights: True" in run(f"{ranks.strip()} --steps 30")


def test_the_command_lines_of_the_arena(run, tmp_path):
    (tmp_path / "script.py").write_text("import sys, numpy; print(numpy.empty(2), sys.argv[1:])")
    for program in ("script.py", "-m script"):
        printed = run(f"python -m arena --capacity 8M --poison {program} a --b")
        assert printed == "[nan nan] ['a', '--b']\n"
    run("python -m arena --report out.html --max-events 100 script.py")
    assert "</html>" in (tmp_path / "out.html").read_text("utf-8")


@pytest.mark.parametrize(
    "harness",
    [
        "parity",
        *(pytest.param(it, marks=slow) for it in ["gradcheck", "oracle", "ulp", "invariance"]),
    ],
)
def test_the_command_line_of_a_harness(harness, run, tmp_path):
    options = "--engine native --dtype float64 --profile native_f64 --arena 64MiB --seed 1"
    printed = run(f"python -m graph.verify {harness} --op tanh exp {options} --json out.json")
    assert "PASS" in printed and (tmp_path / "out.json").stat().st_size


# ---- The examples ----

# The arguments of each script, and a pattern for what it must print.
EXAMPLES = {
    "find_a_leak": ("--picture leak.html", r"3\. A gradient"),
    "numpy_loop": ("", "capped at 16 MiB"),
    "ppo_cartpole": ("", "solved after"),
    "torch_loop": ("", "The arena's peak was"),
    "train_gpt": ("--steps 20", "at most, 0 B now"),
    "train_resnet": ("", r"held-out accuracy (9[7-9]|100)\S*%"),
    "verify_custom_node": ("", r"Snake\n(.*green.*\n){5}"),
    "wolf_hazard": ("", r"(?s)variance 2\.5.*variance nan"),
}
SLOW_EXAMPLES = ("numpy_loop", "torch_loop", "train_resnet", "verify_custom_node")


@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=[slow] * (it in SLOW_EXAMPLES)) for it in EXAMPLES]
)
def test_an_example(name, run):
    arguments, pattern = EXAMPLES[name]
    printed = run(f"python examples/{name}.py {arguments}")
    assert re.search(pattern, printed), printed


def test_no_example_is_left_out():
    scripts = {
        Path(it).stem for it in FILES if it.startswith("examples/") and b"__main__" in FILES[it]
    }
    assert scripts == {*EXAMPLES, "finetune_gpt2", "train_mpi"}  # the training page runs those two


@slow
def test_the_demo_learns_and_compiling_changes_nothing(run):
    printed = run("python examples/train_gpt.py --steps 120")
    after, entropy = re.search(r"-> (\S+) nats \(unigram entropy (\S+)\)", printed).groups()
    assert float(after) < 0.85 * float(entropy)
    plain = run("python examples/train_gpt.py --steps 120 --uncompiled")
    assert plain.partition("speed ")[0] == printed.partition("speed ")[0]


@slow
def test_the_programs_that_embed_the_arena(run):
    run("cmake -S examples/embed -B build -G Ninja && cmake --build build")
    run("build/steps && build/containers")


# ---- Names ----


def test_the_public_api_has_only_grown():
    listing = "tests/project/public_api.txt"
    assert set(text(listing).splitlines()) <= set((ROOT / listing).read_text("utf-8").splitlines())


def test_every_make_target_remains():
    makefiles = [text(it) for it in FILES if it == "Makefile" or it.startswith("mk/")]
    targets = " ".join(re.findall(r"^\.PHONY:(.*)", "".join(makefiles), re.M)).split()
    assert "demo" in targets
    done = subprocess.run(("make", "--dry-run", *targets), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_extra_and_entry_point_remains():
    then = tomllib.loads(text("pyproject.toml"))["project"]
    now = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert then["optional-dependencies"].keys() <= now["optional-dependencies"].keys()
    assert then["entry-points"]["pytest11"].keys() <= now["entry-points"]["pytest11"].keys()


def test_the_environment_variables_still_take_effect(run):
    program = shlex.quote("import graph; print('{isa} {threads}'.format(**graph.provenance()))")
    assert run(f"PINARENA_ISA=generic PINARENA_NUM_THREADS=3 python -c {program}") == "generic 3\n"


@slow
@pytest.mark.parametrize(
    "script",
    [
        it
        for it in FILES
        if it.startswith(("examples/", "benchmarks/")) and b"argparse" in FILES[it]
    ],
)
def test_todays_script_has_the_flags_that_it_had(script, run):
    lines = [line for line in text(script).splitlines() if "SUPPRESS" not in line]
    flags = re.findall(r'add(?:_argument)?\(\s*"(--[\w-]+)"', "\n".join(lines))
    offered = re.findall(r"--[\w-]+", run(f"python {shlex.quote(str(ROOT / script))} --help"))
    assert flags and set(flags) <= set(offered)
