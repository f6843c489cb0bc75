"""Every block of the manual runs, its links lead somewhere, and it stays short."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.processes import ROOT, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MOST_WORDS = 22_000
# These blocks are parts of a build, and the named tests run them.
BUILT_ELSEWHERE = {
    "arena.md": {"c", "cmake"},  # tests/arena/test_embedding.py
    "adding-an-op.md": {"c", "py"},  # tests/kernels/test_adding_an_op.py
}


def blocks(page):
    return re.findall(r"^ *```(.*?)\n(.*?)^ *```", page.read_text("utf-8"), re.S | re.M)


def blocks_in(language, page):
    return [text for name, text in blocks(page) if name == language]


def for_pages(*languages):
    pages = [page for page in PAGES if all(blocks_in(name, page) for name in languages)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def is_shown(excerpt, printed):
    """Spacing is ignored, and `...` stands for any text."""
    pieces = (re.escape(" ".join(piece.split())) for piece in excerpt.split("..."))
    return bool(re.search(".*".join(pieces), " ".join(printed.split())))


@for_pages()
def test_no_block_goes_unrun(page):
    run_here = {"sh", "python", "text"} if blocks_in("python", page) else {"sh"}
    assert {name for name, _ in blocks(page)} <= run_here | BUILT_ELSEWHERE.get(page.name, set())


@for_pages("python")
def test_python_runs_as_one_script_and_prints_the_text_that_is_shown(page, tmp_path):
    script = tmp_path / page.with_suffix(".py").name
    script.write_text("\n".join(blocks_in("python", page)), "utf-8")
    done = python(script, cwd=tmp_path)
    if "No module named 'torch'" in done.stderr:
        pytest.skip("torch is not installed")
    assert done.returncode == 0, done.stderr
    for excerpt in blocks_in("text", page):
        assert is_shown(excerpt, done.stdout), done.stdout


def test_text_that_was_not_printed_is_noticed():
    assert is_shown("a  1\n...\nc 3 ...", "a 1\nb 2\nc   3 and more")
    assert not is_shown("a 1\nc 3", "a 1\nb 2\nc 3")


@for_pages("sh")
def test_commands_run_here_or_are_stages_of_ci(page, tmp_path):
    stages = re.findall(r"stage (make .*)", (ROOT / ".ci" / "run").read_text("utf-8"))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for line in "".join(blocks_in("sh", page)).splitlines():
        if line.startswith("make "):
            assert line.partition("#")[0].strip() in stages
            continue
        environment = os.environ | {"PATH": path}
        done = subprocess.run(line, shell=True, cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr


@for_pages()
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@for_pages()
def test_the_files_that_it_names_exist(page):
    folders = "arena|benchmarks|csrc|docs|examples|graph|tests"
    named = re.findall(rf"`(?:python )?((?:{folders})/[\w/.]*)[` ]", page.read_text("utf-8"))
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_manual_is_short():
    assert sum(len(page.read_text("utf-8").split()) for page in PAGES) <= MOST_WORDS
