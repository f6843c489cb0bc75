"""Stops an update whose gradients are not finite.

The check is an assertion inside the replay, so an update that goes ahead never waits for the norm.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from graph.compile.update.assertions import assertion, raised_by
from graph.core.state import State
from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT64, INT64
from graph.engines.errors import BadIndexError, GraphError, warn_user
from graph.engines.launch import Launch, Phase
from graph.engines.program import Program, single
from graph.engines.tensor import Tensor

_CHOICES = None, "raise", "skip", "ignore"
_LABEL = "the check of the gradient norm"
_ADD = single("add", FLOAT64, (None, None))
# Its outputs are sqrt(x), and 1 if x is not finite, which is when x - x is NaN.
_NORM_AND_INDEX = Program(
    FLOAT64, 1, (), (("sqrt", (0,)), ("subtract", (0, 0)), ("not_equal", (2, 2))), (1, 3)
)


class NormCheck:
    """A compiled step's `on_nonfinite`. `clips` says whether its optimizer clips."""

    def __init__(self, on_nonfinite: object, clips: Callable[[], bool]) -> None:
        if not (isinstance(on_nonfinite, str | None) and on_nonfinite in _CHOICES):
            raise GraphError(
                f'on_nonfinite must be "raise", "skip" or "ignore", not {on_nonfinite!r}'
            )
        self._choice, self._clips = on_nonfinite, clips
        self._norm = State.of(np.array(-1.0), FLOAT64)

    @property
    def stops(self) -> bool:
        """Whether gradients that are not finite stop the update."""
        return self._clips() if self._choice is None else self._choice != "ignore"

    @property
    def norm(self) -> float | None:
        """The latest norm that was measured."""
        norm = float(self._norm.read())
        return None if norm < 0 else norm

    @norm.setter
    def norm(self, norm: float | None) -> None:
        self._norm.write(-1.0 if norm is None else norm)

    def norm_on(self, engine: Engine) -> Tensor | None:
        """Where an update is to write its norm, if the step measures it."""
        return self._norm.on(engine) if self._choice is not None or self._clips() else None

    def report(self) -> None:
        """Tells the user of an update that was stopped, unless they chose to skip."""
        if self._choice == "raise":
            raise GraphError(
                f"the gradients are not finite (their norm is {self.norm}), so nothing was "
                'updated. Check the inputs and the learning rate, or use on_nonfinite="skip"'
            ) from None
        if self._choice is None:
            warn_of_skip(': step.skipped counts these, and on_nonfinite="skip" stops this warning')


def norm_launches(
    engine: Engine, squares: Sequence[Tensor], norm: Tensor, stops: bool
) -> list[Launch]:
    """They write the root of the sum of `squares` to `norm`. If `stops`, they fail unless it is
    finite, and so must come before any launch that changes state."""
    empty, launches = engine.memory.empty, []
    total, *others = squares
    for other in others:
        earlier, total = total, empty((), FLOAT64, _LABEL)
        launches.append(Launch("map", (total,), (earlier, other), (_ADD,), _LABEL))
    index = empty((), INT64, _LABEL)
    launches.append(Launch("map", (norm, index), (total,), (_NORM_AND_INDEX,), _LABEL))
    if stops:
        launches.append(assertion(empty((), FLOAT64, _LABEL), index, norm, _LABEL, Phase.UPDATE))
    return launches


def is_nonfinite(error: BadIndexError) -> bool:
    """Whether the launches of `norm_launches` raised it."""
    return raised_by(_LABEL, error)


def warn_of_skip(advice: str = "") -> None:
    warn_user(
        f"an update was skipped, because its gradients are not finite{advice}", RuntimeWarning
    )
