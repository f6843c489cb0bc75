"""Checks of an operand's values, for definitions. They run on the host, and so need no kernel.

A definition lists a check after its outputs, so that it runs in forward only.
"""

from __future__ import annotations

import numpy as np

from graph.core.context import Context
from graph.core.op import Op
from graph.engines.base import Engine
from graph.engines.errors import BadIndexError, GraphError
from graph.engines.tensor import Spec, Tensor


class _HostCheck(Op):
    differentiable = False

    def check(self, given: np.ndarray) -> None:
        raise NotImplementedError

    def infer(self, x: Tensor) -> Spec:
        return x.spec

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        ctx.engine.call(self._download_and_check, (x,), list, ctx.label)
        return x

    def _download_and_check(self, engine: Engine, x: Tensor) -> list[Tensor]:
        self.check(engine.memory.download(x))
        return []


class CheckIndices(_HostCheck):
    """Raises unless each index, other than `ignored`, is at least 0 and below `limit`. Gather alone
    would count a negative id or target from the end."""

    name = "check_indices"

    def __init__(self, what: str, limit: int, ignored: int | None = None) -> None:
        self.what, self.limit, self.ignored = what, limit, ignored

    def check(self, given: np.ndarray) -> None:
        bad = given[((given < 0) | (given >= self.limit)) & (given != self.ignored)]
        if bad.size:
            raise BadIndexError(self.what, int(bad[0]), self.limit)


class CheckLargestLogits(_HostCheck):
    """Its operand is the largest logit of each row, and it raises unless all are finite."""

    name = "check_largest_logits"

    def check(self, given: np.ndarray) -> None:
        if not (finite := np.isfinite(given)).all():
            row = int(finite.argmin())
            fault = "is all -inf" if given.flat[row] < 0 else f"holds {given.flat[row]}"
            raise GraphError(f"row {row} of the logits {fault}, so it has no probabilities")
