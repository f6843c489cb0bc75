"""A parameter's count of updates, where PyTorch keeps it out of the update's reach."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graph.core.state import State
from graph.torch.step.parameters import Borrowed


class Count:
    """PyTorch's may be an int, or lie on the host for a parameter on a GPU. The update raises
    `state`, and the host raises PyTorch's, so that neither waits for the other."""

    __slots__ = ("_get", "_ours", "_p", "_set", "_version", "state")

    def __init__(
        self, p: Borrowed, state: State, get: Callable[[], Any], set_: Callable[[Any], Any]
    ) -> None:
        self._p, self.state, self._get, self._set = p, state, get, set_
        self._ours: Any = None
        """What `state` holds."""
        self.before_update()

    def before_update(self) -> None:
        """Takes on a count that was changed since, as by a plain step."""
        if (theirs := self._get()) != self._ours:
            self.state.write(theirs)
            self._ours = theirs
        self._version = self._p.version.cell.value

    def after_update(self) -> None:
        if self._p.version.cell.value == self._version:
            return  # it had no gradient
        # A write by the function raises the version too, and then only the update's count tells.
        self._ours = self.state.read().item() if self._p.is_assigned else self._ours + 1
        self._set(self._ours)
