"""The op under test: one of the registry, or a user's own node or function."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from graph.core.custom import CustomOp
from graph.core.leaves import apply
from graph.core.node import Node
from graph.core.registry import REGISTRY, Record, Samples, Tolerance
from graph.core.value import Value
from graph.verify.tolerances import check_limits

OpSelection = str | Record | Iterable[str | Record] | None


def records(ops: OpSelection) -> list[Record]:
    """None is the whole registry. A name is an op's, or `module:attribute` for a user's record."""
    if ops is None:
        return [REGISTRY[name] for name in sorted(REGISTRY)]
    if isinstance(ops, str | Record):
        ops = [ops]
    return [_find(op) for op in ops]


def _find(subject: Any) -> Record:
    if isinstance(subject, str) and ":" in subject:
        try:
            subject = pkgutil.resolve_name(subject)
        except (ImportError, AttributeError) as error:
            raise ValueError(f"cannot load the op {subject!r}: {error}") from error
    elif isinstance(subject, str):
        if subject not in REGISTRY:
            raise ValueError(
                f"there is no op {subject!r}: choose from {', '.join(sorted(REGISTRY))}"
            )
        subject = REGISTRY[subject]
    if not isinstance(subject, Record):
        raise ValueError(f"{subject!r} is not an op's record: make one with graph.verify.subject")
    return subject


def subject(
    target: Callable[..., Any],
    samples: Samples,
    twin: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    tolerance: Tolerance = "elementwise",
    overrides: Mapping[str, Mapping[str, float]] | None = None,
    mixes_rows: str = "",
) -> Record:
    """A record for a Node subclass, or for a function of values, that stays out of the registry.

    A sample's keyword arguments go to a node's constructor, and the others to its `forward`.
    The other arguments are the fields of `Record`.
    """
    if isinstance(target, Node):
        raise ValueError(f"pass the class {type(target).__name__}: each sample needs a new node")
    if not callable(target):
        raise ValueError(f"a subject is a Node subclass or a function of values, not {target!r}")
    if not callable(samples):
        raise ValueError("samples is a function that takes a random generator and yields Samples")

    def add_node(*inputs: Any, **options: Any) -> Value:
        return apply(CustomOp(target(**options)), *inputs)

    is_node = isinstance(target, type) and issubclass(target, Node)
    function = add_node if is_node else target
    record = Record(
        name or str(getattr(target, "__name__", type(target).__name__)),
        function,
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
