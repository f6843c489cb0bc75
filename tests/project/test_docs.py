"""The manual's Python runs, and its links lead somewhere."""

import re

import pytest
from support.processes import ROOT, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def scripts():
    """A page's blocks run as one script, but for those that download a model."""
    for page in PAGES:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
        if offline := [it for it in blocks if "from_pretrained(" not in it]:
            yield pytest.param("\n".join(offline), id=page.name)
        for block in [it for it in blocks if it not in offline]:
            yield pytest.param(block, id=f"{page.name} with a model", marks=pytest.mark.download)


@pytest.mark.parametrize("source", [*scripts()])
def test_python_blocks_run(source, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(source, "utf-8")
    done = python(script, cwd=tmp_path)
    if absent := re.search(r"No module named '(torch|transformers|cupy|mpi4py)'", done.stderr):
        pytest.skip(f"{absent[1]} is not installed")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
