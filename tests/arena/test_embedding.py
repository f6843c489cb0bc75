"""The C example of docs/arena.md builds and runs, as C and as C++."""

import re
import shutil
import subprocess

import pytest
from support.processes import ROOT


def block(language):
    page = (ROOT / "docs/arena.md").read_text("utf-8")
    return re.search(rf"^```{language}\n(.*?)^```", page, re.S | re.M)[1]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("language", "source", "compiler"), [("C", "main.c", "cc"), ("CXX", "main.cpp", "c++")]
)
def test_the_page_builds_and_runs(tmp_path, language, source, compiler):
    for program in ("cmake", compiler):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    (tmp_path / "pinarena").symlink_to(ROOT)
    (tmp_path / source).write_text(block("c"))
    (tmp_path / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.20)\nproject(p {language})\n"
        f"add_executable(my_program {source})\n"
        "target_compile_options(my_program PRIVATE -Wall -pedantic-errors -Werror)\n"
        + block("cmake")
    )
    generator = ["-G", "Ninja"] if shutil.which("ninja") else []
    run("cmake", "-B", "build", *generator, cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    run("build/my_program", cwd=tmp_path)
