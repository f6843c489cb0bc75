"""The examples of docs/adding-an-op.md still fit the code, as far as shows without a new build."""

import os
import re
import shlex
import shutil
import subprocess

from support.processes import ROOT, python

PAGE = (ROOT / "docs" / "adding-an-op.md").read_text("utf-8")
BLOCKS = dict(re.findall(r"^```(?:c|py)\n(?:/\*|#) (\S+).*?\n(.*?)^```", PAGE, re.S | re.M))

# The NumPy engine needs only the names that a new build would export.
SCRIPT = """
import dataclasses, importlib
from graph import verify
from graph.engines import _kernels, program
from graph.engines.kernels import KERNELS

for name, arity in ("softsign", 1), ("softsign_grad", 2):
    if name not in _kernels.FORMULAS:
        program.FORMULA_IDS[name], program.ARITIES[name] = len(_kernels.FORMULAS), arity
        _kernels.FORMULAS += (name,)
KERNELS.setdefault("leaky_sum", dataclasses.replace(KERNELS["hadamard"], cpu_only=True))

for file, name in ("activation", "softsign"), ("reduction", "leaky_sum"):
    family = importlib.import_module(f"graph.ops.{file}")
    if not hasattr(family, name):
        exec(BLOCKS[f"graph/ops/{file}.py"], vars(family))
    assert verify.gradcheck([name], engine="numpy").ok, name
"""


def test_the_c_examples_compile_against_todays_headers(tmp_path):
    folder = shutil.copytree(ROOT / "csrc" / "kernels", tmp_path / "csrc" / "kernels")
    end = "// clang-format on"
    for path, last_line in [
        ("csrc/kernels/shared/formulas.h", end),
        ("csrc/kernels/kernel_table.h", '#include "kernel_table_end.h"'),
    ]:
        text = (tmp_path / path).read_text("utf-8")
        assert last_line in text
        if BLOCKS[path] not in text:  # it is there already for a reader who followed the page
            text = text.replace(last_line, BLOCKS[path] + last_line)
        (tmp_path / path).write_text(text, "utf-8")
    (folder / "cpu" / "leaky_sum.c").write_text(BLOCKS["csrc/kernels/cpu/leaky_sum.c"], "utf-8")
    command = [*shlex.split(os.environ.get("CC", "cc")), "-fsyntax-only", "-Wall", "-Werror"]
    command += ["-fopenmp-simd", "-I.", "-DPK_ISA=generic", "-DPK_REAL_BITS=32"]
    command += ["cpu/leaky_sum.c", "cpu/map/steps.c", "signatures.c", "dispatch.c"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_python_examples_pass_gradcheck(tmp_path):
    script = tmp_path / "examples.py"
    script.write_text(f"BLOCKS = {BLOCKS!r}\n{SCRIPT}", "utf-8")
    done = python(script)
    assert done.returncode == 0, done.stderr
