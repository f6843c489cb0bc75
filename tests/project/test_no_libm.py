"""No result passes through a maths library, whose last bits differ from one machine to another."""

import ast
import re
import subprocess

import numpy as np
import pytest
from support.processes import ROOT

from graph.engines import _kernels

REFERENCES = ROOT / "graph/verify", ROOT / "graph/engines/numpy"
EXACT_IN_MATH = {
    *("ceil", "floor", "trunc", "copysign", "fabs", "fmod", "frexp", "ldexp", "sqrt", "isqrt"),
    *("prod", "gcd", "lcm", "isclose", "isfinite", "isinf", "isnan", "inf", "nan", "pi"),
}
INEXACT_IN_NUMPY = re.compile(
    r"(arc|a)?(sin|cos|tan)[h2]?|sinc|exp(2|m1)?|log(2|10|1p|addexp2?)?|(float_)?pow(er)?|cbrt|hypot"
    r"|(nan)?(sum|mean|std|var)|average|v?dot|inner|tensordot|matmul|einsum|convolve|interp"
    r"|(lin|log|geom)space|linalg|polynomial|polyval|fft"
)
EXACT_DRAWS = {"random", "integers", "permutation", "bytes"}
POWERS_OF_VALUES = {
    "graph/ops/power.py": {"a ** where((a == 0) & (b == 0), 0, b - 1)"},
    "graph/ops/rotary.py": {"self.base ** (arange(pairs).astype(FLOAT64) / -max(pairs, 1))"},
    "graph/optim/fused.py": {"beta1 ** step", "beta2 ** step"},
    "graph/optim/unfused.py": {"beta1 ** step", "beta2 ** step"},
    "graph/torch/rules/distances.py": {"ops.where(zero, 1, x) ** exponent"},
    "graph/torch/rules/embedding.py": {
        "abs(rows) ** p",
        "(abs(rows) ** p).sum(1, keepdims=True) ** (1 / p)",
    },
    "graph/torch/rules/gamma.py": {"(1 + z * ops.rsqrt(9 * d)) ** 3"},
    "graph/torch/rewrites/matching.py": {"other ** (-1)"},
    "graph/torch/rewrites/layers.py": {
        *("x ** 2", "x ** 3", "_CENTRED ** 2"),
        "Sum(Named('eps', lambda it: 0 <= it < inf), [variance]) ** (-0.5)",
    },
}
"""Where `**` is our own op or a pattern. On Python's floats it is libm's pow."""


def is_inexact(node):
    match node:
        case ast.Attribute(ast.Name("math"), name):
            return name not in EXACT_IN_MATH
        case ast.ImportFrom("math", names):
            return any(it.name not in EXACT_IN_MATH for it in names)
        case ast.Attribute(ast.Name("np"), name):
            return bool(INEXACT_IN_NUMPY.fullmatch(name))
        case ast.Call(ast.Attribute(ast.Name("rng") | ast.Call(ast.Name("generator")), name)):
            return name not in EXACT_DRAWS and hasattr(np.random.Generator, name)
        case ast.BinOp(left, ast.Pow(), right):
            is_fraction = re.match(r"-|\d+\.", ast.unparse(right))
            return not ast.unparse(left).isdigit() or bool(is_fraction)
    return isinstance(node, ast.Name) and node.id == "pow"


def inexact_uses(node, has_records):
    """It passes over an op's samples and its twin in PyTorch, which only the harnesses run."""
    is_function = isinstance(node, ast.FunctionDef | ast.Lambda)
    if has_records and is_function and {"rng", "torch"} & {it.arg for it in node.args.args}:
        return
    if is_inexact(node):
        yield ast.unparse(node)
    is_modular = isinstance(node, ast.Call) and ast.unparse(node.func) == "pow" and node.args[2:]
    for child in node.args if is_modular else ast.iter_child_nodes(node):
        yield from inexact_uses(child, has_records)


def test_python_computes_with_no_inexact_function():
    found = {}
    for path in ROOT.glob("graph/**/*.py"):
        if not any(map(path.is_relative_to, REFERENCES)):
            tree = ast.parse(path.read_text("utf-8"))
            if uses := {*inexact_uses(tree, path.parent.name in ("ops", "loops"))}:
                found[path.relative_to(ROOT).as_posix()] = uses
    assert found == POWERS_OF_VALUES


@pytest.mark.parametrize(
    "source",
    [
        *("n**-0.5", "2**0.5", "2**-n", "pow(a, b)", "math.log(2)", "from math import inf, exp"),
        *("np.cos(x)", "np.linalg.norm(x)", "rng.uniform(0, 3)", "generator(0).standard_normal()"),
    ],
)
def test_an_inexact_function_is_found(source):
    assert [*inexact_uses(ast.parse(source), False)]


def test_the_kernels_import_nothing_from_libm():
    def symbols(path, which):
        listed = subprocess.check_output(["nm", "-D", which, path], text=True)
        return {line.split()[-1].partition("@")[0] for line in listed.splitlines()}

    with open("/proc/self/maps") as maps:
        libm = re.search(r"/\S*/libm[.-]\S*", maps.read())[0]
    offered, imported = symbols(libm, "--defined-only"), symbols(_kernels.__file__, "-u")
    assert "pow" in offered and "memcpy" in imported
    assert offered & imported <= {"sqrt", "sqrtf", "fma", "fmaf"}


def test_the_kernel_sources_name_only_exact_functions():
    """CUDA's are inlined, so no list of symbols would show them."""
    inexact = re.compile(
        r"\b(?:__builtin_|__)?(?:a?(?:sin|cos|tan)(?:h|2|pi)?|sincos|exp(?:2|10|m1)?|log(?:2|10|1p)?"
        r"|pow|r?cbrt|r?hypot|rsqrt|erfc?|normcdf|fdivide|[lt]gamma)f?\s*[()]"
    )
    assert all(map(inexact.search, ["__expf(x)", "PK_LIBM(pow)(a, b)", "rsqrtf (x)"]))
    paths = [*ROOT.glob("csrc/cuda/*"), *ROOT.glob("csrc/kernels/*/**/*.[ch]")]
    assert len(paths) > 50
    for path in paths:
        code = re.sub(r"/\*.*?\*/", "", path.read_text("utf-8"), flags=re.S)
        assert inexact.findall(code) == [], path.name
