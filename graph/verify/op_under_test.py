"""The op under test: one of the registry, or a user's own node or function."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from graph.core.node import Node
from graph.core.registry import REGISTRY, Record, Samples, Tolerance
from graph.verify.tolerances import check_limits
from graph.verify.torch_subject import is_autograd_function
from graph.verify.users_function import UsersFunction

OpSelection = str | Record | Iterable[str | Record] | None


def records(ops: OpSelection) -> list[Record]:
    """None is the whole registry. A name is an op's, or `module:attribute` for a user's record."""
    return [_find(op) for op in (sorted(REGISTRY) if ops is None else as_list(ops))]


def as_list(ops: Any) -> list[Any]:
    return list(ops) if isinstance(ops, Iterable) and not isinstance(ops, str) else [ops]


def is_built_in(record: Record) -> bool:
    """The project's tests also cover its own ops, so the harnesses give users' ops more checks."""
    module = getattr(record.function, "__module__", None) or ""
    return REGISTRY.get(record.name) is record and module.startswith(("graph.ops.", "graph.loops."))


def has_twin(record: Record) -> bool:
    return record.twin is not _no_twin


def load(name: str) -> Any:
    """What `module:attribute` names."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SystemExit) as error:
        raise ValueError(f"cannot load the op {name!r}: {error!r}") from error


def _find(subject: Any) -> Record:
    if isinstance(subject, str) and subject not in REGISTRY and ":" in subject:
        subject = load(subject)
    elif isinstance(subject, str):
        if subject not in REGISTRY:
            raise ValueError(
                f"there is no op {subject!r}: choose from {', '.join(sorted(REGISTRY))}"
            )
        subject = REGISTRY[subject]
    if not isinstance(subject, Record):
        raise ValueError(f"{subject!r} is not an op's record: make one with graph.verify.subject")
    check_limits(subject)
    if is_built_in(subject) or isinstance(subject.function, UsersFunction):
        return subject
    return replace(subject, function=UsersFunction(subject.function, subject.name))


def subject(
    target: Callable[..., Any],
    samples: Samples,
    twin: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    tolerance: Tolerance = "elementwise",
    overrides: Mapping[str, Mapping[str, float]] | None = None,
    mixes_rows: str = "",
    outputs: int = 1,
) -> Record:
    """A record, outside the registry, for a Node subclass or a function of values; or for a
    function, module or `autograd.Function` of PyTorch's, which then runs there.

    A sample's keyword arguments go to a node's constructor, and the others to its `forward`.
    `outputs` is how many arrays a node or PyTorch code returns. The other arguments are the fields
    of `Record`. The command line takes a subject as `--op module:name`.

    The harnesses add strided layouts, and compare each result with a node's `infer`. PyTorch code
    runs with its own backward, and gradcheck covers a module's parameters. Its twin must not run
    the same code. Mark a backward `once_differentiable` if its second derivative is not meant to
    be right.
    """
    if isinstance(target, Node):
        raise ValueError(f"pass the class {type(target).__name__}: each sample needs a new node")
    if not callable(target):
        raise ValueError(f"a subject is a Node subclass or a function of values, not {target!r}")
    if not callable(samples):
        raise ValueError("samples is a function that takes a random generator and yields Samples")
    if not (twin is None or callable(twin)):
        raise ValueError(f"twin is a function, called as twin(torch, *arguments), not {twin!r}")
    if type(outputs) is not int or outputs < 1:
        raise ValueError(f"outputs must be a whole number from 1, not {outputs!r}")
    owner = getattr(target, "__self__", None)
    named = owner if is_autograd_function(owner) else target
    name = name or str(getattr(named, "__name__", type(named).__name__))
    record = Record(
        name,
        UsersFunction(target, name, outputs),
        samples,
        twin or _no_twin,
        tolerance,
        mixes_rows=mixes_rows,
        overrides=overrides or {},
    )
    check_limits(record)
    return record


def _no_twin(*args: Any, **kwargs: Any) -> Any:
    raise ValueError("the oracle needs a twin: give `subject` the same function in PyTorch")
