"""Each op has one record. Operators on values, and every harness, find the ops here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np


class Sample:
    """One call of an op, written with arrays where a graph has values.

    Every NumPy array among the arguments (inside lists too) becomes a graph input. Floats are given
    as float64, which a harness casts, and get gradients; keep them away from kinks and ties. A
    harness also runs each sample with strided views of its inputs.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def map(self, convert: Callable[[np.ndarray], Any]) -> Sample:
        """The same call with each array converted, in order."""

        def visit(item: Any) -> Any:
            if isinstance(item, list):
                return [visit(part) for part in item]
            return convert(item) if isinstance(item, np.ndarray) else item

        return Sample(*map(visit, self.args), **{k: visit(v) for k, v in self.kwargs.items()})


Samples = Callable[[np.random.Generator], Iterable[Sample]]
Tolerance = Literal["elementwise", "accumulating", "model"]


@dataclass(frozen=True)
class Record:
    name: str
    function: Callable[..., Any]
    """Applies the op to values: one `Op`, which sits beside it, or a composition of other ops."""
    samples: Samples
    """They cover broadcasting, odd sizes and empty arrays."""
    twin: Callable[..., Any]
    """`twin(torch, *args, **kwargs)` is the same call in PyTorch, on tensors."""
    tolerance: Tolerance = "elementwise"
    """Its row in the tolerance table: "accumulating" if it sums many terms."""
    differs: str = ""
    """Where it differs from PyTorch on purpose."""
    mixes_rows: str = ""
    """Why it has no batch axis along which rows are independent, if it has none."""
    overrides: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Its own limits by dtype, such as `{"float32": {"forward_atol": 1e-5}}`. Give the reason."""


REGISTRY: dict[str, Record] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def register(
    samples: Samples, twin: Callable[..., Any], name: str | None = None, **fields: Any
) -> Callable[[_Function], _Function]:
    """Records the decorated function as an op, under its own name by default."""

    def add(function: _Function) -> _Function:
        key = name or function.__name__
        if key in REGISTRY:
            raise ValueError(f"an op named {key!r} is already registered")
        REGISTRY[key] = Record(key, function, samples, twin, **fields)
        return function

    return add
