"""In arena/ and graph/, only the CUDA device's file names CuPy in code. Comments may."""

import ast

import pytest
from support.processes import ROOT


def lines_naming_cupy(source):
    """Those of imports, identifiers and strings, but not of docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    return {
        node.lineno
        for node in nodes
        if not (isinstance(node, ast.Constant) and id(node) in docstrings)
        for _, value in ast.iter_fields(node)
        if isinstance(value, str) and "cupy" in value.lower().replace("occupy", "")
    }


def test_only_the_cuda_device_names_cupy():
    paths = [path for package in ("arena", "graph") for path in (ROOT / package).rglob("*.py")]
    found = {str(it.relative_to(ROOT)): lines_naming_cupy(it.read_text("utf-8")) for it in paths}
    assert found.pop("arena/devices/cuda.py")
    assert {name: lines for name, lines in found.items() if lines} == {}


@pytest.mark.parametrize(
    "code",
    [
        "import cupy as xp",
        "from cupy_backends.cuda import libs",
        "from arena.devices.cuda import import_cupy",
        "sys.modules.get('cupy')",
        "device.cupy_stream",
        "raise TypeError(f'{x} is a CuPy array')",
    ],
)
def test_a_use_is_found(code):
    assert lines_naming_cupy(f'"""About CuPy."""\n# CuPy\n{code}') == {3}
