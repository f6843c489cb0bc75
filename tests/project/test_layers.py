"""Imports run down the layers, never up, and no files import each other in a cycle."""

import ast
from graphlib import CycleError, TopologicalSorter

import pytest
from support.processes import ROOT, output_of

from graph.engines.kernels import KERNELS

LAYERS = [
    "graph.verify",
    "graph.torch",
    "graph.torch.step",
    "graph.torch.backend",
    "graph.torch.rules",
    "graph.torch.lower",
    "graph.torch.rewrites",
    "graph.torch.trace",
    "graph.torch.ir",
    "graph.torch.tensors",
    "graph.torch.errors",
    "graph.torch.versions",
    "graph",
    "graph.distributed",
    "graph.loops",
    "graph.compile",
    "graph.compile.step",
    "graph.compile.profile",
    "graph.compile.update",
    "graph.compile.replay",
    "graph.compile.plan",
    "graph.compile.passes",
    "graph.compile.record",
    "graph.compile.ir",
    "graph.ops",
    "graph.check",
    "graph.core",
    "graph.engines",
    "arena",
]


def depth(module):
    matches = [layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")]
    return LAYERS.index(max(matches, key=len)) if matches else len(LAYERS)


def imported_names(module, source):
    """Those of every import, inside a function or under TYPE_CHECKING too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def upward_imports(module, source):
    return [name for name in imported_names(module, source) if depth(name) < depth(module)]


def import_cycle(sources):
    """The modules of some cycle, or an empty set. A name that is no module counts as an import of
    the module or package that holds it."""
    imports = {
        module: {
            name if name in sources else name.rpartition(".")[0]
            for name in imported_names(module, source)
        }
        for module, source in sources.items()
    }
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return set(error.args[1])
    return set()


def test_no_import_runs_upward():
    paths = [*ROOT.glob("arena/**/*.py"), *ROOT.glob("graph/**/*.py")]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    assert {depth(module) for module in modules} == set(range(len(LAYERS)))
    for module, path in modules.items():
        assert upward_imports(module, path.read_text("utf-8")) == [], module


def test_an_upward_import_is_found():
    source = "import numpy\ndef f():\n    from graph import ops, engines"
    assert upward_imports("graph.core.walker", source) == ["graph.ops"]


def test_no_files_import_each_other_in_a_cycle():
    sources = {}
    for pattern in ("arena/**/*.py", "graph/**/*.py", "arena/**/*.pyi", "graph/**/*.pyi"):
        for path in ROOT.glob(pattern):
            module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            # The stub of a C module only makes it known as a module: it runs no import.
            source = path.read_text("utf-8") if path.suffix == ".py" else ""
            sources[module.removesuffix(".__init__")] = source
    assert {"arena", "graph.executor"} <= set(sources)
    assert import_cycle(sources) == set()


@pytest.mark.parametrize(
    ("closing", "cycle"),
    [
        ("import numpy", set()),
        ("import p.a", {"p.a", "p.b"}),
        ("def f():\n    from p import a", {"p.a", "p.b"}),
        ("if TYPE_CHECKING:\n    from p.a import A", {"p.a", "p.b"}),
        ("from p import A", {"p", "p.a", "p.b"}),
    ],
)
def test_a_cycle_is_found(closing, cycle):
    sources = {"p": "from p.a import A", "p.a": "from p import b", "p.b": closing}
    assert import_cycle(sources) == cycle


def test_the_passes_know_fused_kernels_only_by_their_traits():
    """They may still write launches of the primitives."""
    fused = {name for name, kernel in KERNELS.items() if not kernel.primitive}
    for folder in ("passes", "plan", "replay"):
        paths = [*ROOT.glob(f"graph/compile/{folder}/*.py")]
        trees = [ast.parse(path.read_text("utf-8")) for path in paths]
        nodes = [node for tree in trees for node in ast.walk(tree)]
        constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
        assert paths and not fused & constants, folder


def test_optional_packages_are_imported_only_when_used():
    loaded = output_of("-c", "import sys, arena, graph, graph.verify; print(*sys.modules)").split()
    assert not {"torch", "cupy", "mpi4py", "pytest"} & set(loaded)
