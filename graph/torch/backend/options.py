"""The options of a compiled graph, and the reports of what it leaves to PyTorch."""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import fx

from arena import Arena
from graph.engines.native import NativeEngine
from graph.torch.errors import Refused, warn_of_fallbacks

reported = WeakKeyDictionary[Arena, set[str]]()
"""The ops that have had their warning. Dynamo may make several graphs of one line."""


class Untraceable(Exception):
    """Part of a region must run in PyTorch: `node`, or all of it if that is None."""

    def __init__(self, node: fx.Node | None, reason: str) -> None:
        super().__init__(reason)
        self.node, self.reason = node, reason


class Options(NamedTuple):
    engine: NativeEngine
    fallback: str

    def report_fallbacks(self, reasons: dict[str, str]) -> None:
        """Takes, by the op and its line, why it is to run in PyTorch."""
        if reasons and self.fallback == "error":
            what, why = next(iter(reasons.items()))
            raise Refused(
                f'{what} is not supported: {why}. Pass options={{"fallback": "warn"}} to run it '
                "in PyTorch"
            )
        warn_of_fallbacks(reasons, reported.setdefault(self.engine.arena, set()))
