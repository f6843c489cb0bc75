"""The methods of a Module that convert its floats to another dtype, in place."""

from __future__ import annotations

from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from arena.devices import HOST
from graph.core.access import ids
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.core.transaction import Access, begin_commit, run_to_the_end, transaction
from graph.engines.arrays import as_dtype
from graph.engines.dtypes import FLOAT32, FLOAT64, FLOAT_NAMES, bfloat16, is_float
from graph.engines.errors import GraphError


class _Model(Protocol):
    def _all_state(self) -> Any: ...


_Self = TypeVar("_Self", bound=_Model)


def _floats(model: _Model) -> list[Parameter]:
    return [*{p: None for _, p in model._all_state() if is_float(p.dtype)}]


@transaction(lambda self: Access(writes=ids(_floats(self))), one_caller=False)
def to(self: _Self, dtype: Any) -> _Self:
    """Converts the float parameters, gradients and buffers here and below. Graphs, steps and
    optimizers that were made with the old dtype refuse to run, so make new ones."""
    what = f"{type(self).__name__}.to"
    if dtype is None or (dtype := as_dtype(dtype, what)).name not in FLOAT_NAMES:
        raise GraphError(f"{what} takes bfloat16, float32 or float64, not {dtype}")
    begin_commit()
    run_to_the_end([partial(_convert, p, dtype) for p in _floats(self) if p.dtype != dtype])
    return self


def to_bfloat16(self: _Self) -> _Self:
    return to(self, bfloat16())


def to_float32(self: _Self) -> _Self:
    return to(self, FLOAT32)


def to_float64(self: _Self) -> _Self:
    return to(self, FLOAT64)


def _convert(p: Parameter, dtype: np.dtype) -> None:
    array = HOST.zeros(p.shape, dtype)
    array[...] = p.state.on_host()
    if p.grad_state is not None:
        p.grad_state = State.of(p.grad_state.on_host(), dtype)
    p.spare_grad = None
    p.version.cell.value += 1
    p.state.move_to(array)
