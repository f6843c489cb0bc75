"""Imports run down the layers, never up."""

import ast

from support.processes import ROOT, output_of

LAYERS = [
    "graph.verify",
    "graph",
    "graph.compile",
    "graph.ops",
    "graph.core",
    "graph.engines",
    "arena",
]


def depth(module):
    matches = [layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")]
    return LAYERS.index(max(matches, key=len)) if matches else len(LAYERS)


def upward_imports(module, source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name for name in names if depth(name) < depth(module)]


def test_no_import_runs_upward():
    paths = [*ROOT.glob("arena/**/*.py"), *ROOT.glob("graph/**/*.py")]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    assert {depth(module) for module in modules} == set(range(len(LAYERS)))
    for module, path in modules.items():
        assert upward_imports(module, path.read_text("utf-8")) == [], module


def test_an_upward_import_is_found():
    source = "import numpy\ndef f():\n    from graph import ops, engines"
    assert upward_imports("graph.core.walker", source) == ["graph.ops"]


def test_optional_packages_are_imported_only_when_used():
    loaded = output_of("-c", "import sys, arena, graph, graph.verify; print(*sys.modules)").split()
    assert not {"torch", "cupy", "mpi4py", "pytest"} & set(loaded)
