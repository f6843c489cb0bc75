"""Follows each infinity from the node where it first appears.

Many do no harm, such as a mask of -inf, or an `exp` that overflows inside a sigmoid. So one is an
error only once it reaches a result, and the error then names the node that it came from.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, isinf
from typing import Any, NamedTuple

import numpy as np

from graph.check.contents import locate, on_host
from graph.engines.base import Engine
from graph.engines.dtypes import is_float
from graph.engines.errors import GraphError, blame
from graph.engines.tensor import Tensor


class Origin(NamedTuple):
    label: str
    finding: str
    overflow: bool
    """The node made +inf of finite numbers. A mask is given to a node, or is -inf, as log(0) is."""

    def error(self, reached: str) -> GraphError:
        error = GraphError(f"{self.finding} It reaches {reached}.")
        blame(error, self.label)
        return error


class Infinities(NamedTuple):
    where: str
    positive: bool
    """Whether any of them is."""

    def __str__(self) -> str:
        return f"{'inf' if self.positive else '-inf'} {self.where}"


class Source(NamedTuple):
    """Something that a node was given."""

    name: str
    item: Any
    origin: Origin | None


def find_infinities(engine: Engine, item: Any) -> Infinities | None:
    if isinstance(item, float) and isinf(item):
        return Infinities(locate(np.array(True)), item > 0)
    if not isinstance(item, Tensor) or not is_float(item.dtype):
        return None
    array = on_host(engine, item)
    mask = np.asarray(np.isinf(array))
    if not mask.any():
        return None
    return Infinities(locate(mask), bool((array == inf).any()))


def origin_of(
    engine: Engine, label: str, what: str, result: Any, sources: Sequence[Source]
) -> Origin | None:
    """The origin of the infinities in a node's `result`, if it has any."""
    if not (found := find_infinities(engine, result)):
        return None
    tainted = [(it, held) for it in sources if (held := find_infinities(engine, it.item))]
    if not tainted:
        computed = any(isinstance(it.item, Tensor) and is_float(it.item.dtype) for it in sources)
        return Origin(label, f"{what} holds {found}.", found.positive and computed)
    # If both a mask and an overflow came in, +inf is blamed on the overflow, and -inf on the mask.
    source, held = max(
        tainted, key=lambda pair: bool(pair[0].origin and pair[0].origin.overflow) == found.positive
    )
    if source.origin and (source.origin.overflow or held.positive or not found.positive):
        return source.origin
    cause = f"{source.name} holds {held}"
    return Origin(label, f"{what} holds {found}, and {cause}.", False)
