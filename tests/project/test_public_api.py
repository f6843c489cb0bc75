"""The public names and signatures are those of public_api.txt, and docs/api.md has them all.

What is released must keep working. After an addition, refresh the listing and read its diff:

    python tests/project/test_public_api.py
"""

import inspect
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

import arena
import graph
from arena._shim import Heap
from arena.diagnostics.usage import Groups, Usage
from graph import verify
from graph.compile import plan, profile
from graph.optim.state import StateByParameter
from graph.report import GraphReport

LISTING = Path(__file__).with_name("public_api.txt")
REFERENCE = Path(__file__).parents[2] / "docs" / "api.md"

MODULES = [arena, graph, graph.ops, graph.nn, graph.optim, verify]
if HAS_PYTORCH := find_spec("torch") is not None:
    MODULES.append(import_module("graph.torch"))
# Their names are not exported, but calls return them.
RETURNED = {
    arena: [Groups, Usage],
    graph: [plan.Plan, plan.Allocation, profile.Profile, profile.Row, GraphReport],
}
# Only the library makes these, so their constructors are free to change.
MADE_FOR_USERS = {
    *(arena.Block, arena.Pin, arena.Recording, arena.Report, arena.Stats, *RETURNED[arena]),
    *(graph.Graph, graph.Loaded, graph.Saver, graph.Step, graph.Value, *RETURNED[graph]),
    *(graph.nn.Layer, graph.optim.Optimizer),
    *(verify.Batch, verify.Diff, verify.ForwardInvarianceReport, verify.Provenance),
    *(verify.Report, verify.Reports, verify.Result),
    *([graph.torch.CompiledStep] if HAS_PYTORCH else []),
}
# Members that one part of the library offers to another.
INTERNAL = {
    arena.Arena: "options",
    arena.Recording: "events notes timeline tracked",
    Usage: "shares since",
    graph.Saver: "disown empty enabled frames inputs iterations journal key save_input unpin",
    plan.Plan: "fits offsets spread_out",
    graph.Graph: "rng",
    graph.Parameter: "all_names mark_rows marks_rows no_gradient",
    graph.Step: "reached_inputs",
    graph.nn.Buffer: "optional",
    graph.optim.Optimizer: (
        "check_compilable clips fingerprint kernel moments options_restorer progress "
        "reset_state revision set_options state_of takes_rows updates watched"
    ),
    graph.optim.SGD: "kernel takes_rows",
    graph.optim.SparseAdam: "takes_rows",
    graph.optim.Adam: "kernel",
    verify.Diff: "at",
    verify.Profile: "problems",
    verify.Result: "add line raised",
    verify.Sample: "map",
    verify.StressEngine: " ".join(vars(verify.StressEngine)),
}
# Their members count as those of the public class.
PRIVATE_BASES = {arena.Arena: Heap, graph.optim.Optimizer: StateByParameter}


def exports(module):
    names = getattr(module, "__all__", None) or [
        name
        for name, item in vars(module).items()
        if name[0] != "_" and getattr(item, "__module__", "").startswith(module.__name__)
    ]
    found = {name: getattr(module, name) for name in names}
    return found | {cls.__name__: cls for cls in RETURNED.get(module, ())}


def parameters_of(item):
    if not callable(item):
        return []
    if inspect.isclass(item):
        if item in MADE_FOR_USERS or issubclass(item, BaseException):
            return []
        item = item.__init__ if inspect.isfunction(item.__init__) else item
    # Without annotations, whose text differs between versions of Python.
    parameters = inspect.signature(item).parameters.values()
    return [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]


def written(name, item):
    """As the reference gives it: with its signature, if users call it."""
    parameters = parameters_of(item)
    if not callable(item) or (inspect.isclass(item) and not parameters):
        return name
    return name + str(inspect.Signature(parameters)).replace("'", '"')


def members(cls):
    """A class's own, but for fields that its constructor already shows."""
    own = {*vars(cls), *inspect.get_annotations(cls), *vars(PRIVATE_BASES.get(cls, object))}
    shown = {p.name for p in parameters_of(cls) if p.name in inspect.get_annotations(cls)}
    return sorted(n for n in own - shown - {*INTERNAL.get(cls, "").split()} if n[0] != "_")


def listing(members_of=members):
    for module in MODULES:
        for name, item in sorted(exports(module).items()):
            yield written(f"{module.__name__}.{name}", item)
            for member in members_of(item) if inspect.isclass(item) else ():
                yield written(f"{module.__name__}.{name}.{member}", getattr(item, member, None))


def is_method(cls, name):
    return inspect.isfunction(getattr(cls, name, None))


def lines_served(released):
    """Today's lines, and the released ones that still hold: a member may have moved to a base
    class, and a signature may have gained options at its end."""
    names = {line.partition("(")[0].rpartition(".")[2] for line in released}
    inherited = listing(
        lambda cls: [name for name in dir(cls) if name in names and is_method(cls, name)]
    )
    forms = {form for line in (*listing(), *inherited) for form in (line, *earlier_forms(line))}
    return {*listing()} | forms & released


def earlier_forms(line):
    while option := re.search(r"((, )?\*)?(, |(?<=\())\w+=(\([^()]*\)|[^,*()]*)\)$", line):
        line = line[: option.start()] + ")"
        yield line


def omissions(module, page):
    """What the module's section lacks: any name with its signature, and any member's name."""
    section = page.partition(f"\n## {module.__name__}\n")[2].partition("\n## ")[0]
    quoted = re.findall(r"`([^`]+)`", section.replace("\n", " "))
    words = set(re.findall(r"\w+", " ".join(quoted)))
    for name, item in exports(module).items():
        if written(name, item) not in quoted:
            yield written(name, item)
        if inspect.isclass(item):
            yield from (f"{name}.{member}" for member in members(item) if member not in words)


def test_names_and_signatures_are_those_of_the_listing():
    released = set(LISTING.read_text("utf-8").splitlines())
    released = {line for line in released if HAS_PYTORCH or not line.startswith("graph.torch.")}
    now = lines_served(released)
    changes = [f"removed: {line}" for line in sorted(released - now)]
    changes += [f"added: {line}" for line in sorted(now - released)]
    assert not changes, "\n".join([*changes, __doc__])


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_the_reference_has_every_name(module):
    assert list(omissions(module, REFERENCE.read_text("utf-8"))) == []


def test_only_options_at_the_end_may_be_added_to_a_signature():
    assert list(earlier_forms("f(a, *, b=1, c=2)")) == ["f(a, *, b=1)", "f(a)"]
    assert list(earlier_forms("f(a, *, b)")) == list(earlier_forms("f(a=1, *b)")) == []
    assert list(earlier_forms("f(a=1, b=(2, 3))")) == ["f(a=1)", "f()"]
    assert list(earlier_forms("f(*, a=1)")) == ["f()"]


def test_a_stale_signature_and_a_lost_member_are_found():
    page = REFERENCE.read_text("utf-8").replace("seed=0", "seed=1").replace("release_saved", "")
    builder = 'Builder(arena=None, engine="native", seed=0, *, check=False)'
    assert list(omissions(graph, page)) == [builder, "Graph.release_saved"]


if __name__ == "__main__":
    lines = LISTING.read_text("utf-8").splitlines()
    lines += [line for line in listing() if line not in lines]
    LISTING.write_text("".join(f"{line}\n" for line in lines), "utf-8")
