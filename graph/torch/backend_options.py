"""The options of a compiled graph, and the reports of what it leaves to PyTorch."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field

from torch import fx

from graph.engines.native import NativeEngine
from graph.torch.errors import FallbackWarning, Refused


class Untraceable(Exception):
    """Part of a region must run in PyTorch: `node`, or all of it if that is None."""

    def __init__(self, node: fx.Node | None, reason: str) -> None:
        super().__init__(reason)
        self.node, self.reason = node, reason


@dataclass
class Options:
    engine: NativeEngine
    fallback: str
    _reported: set[str] = field(default_factory=set)

    def report_fallbacks(self, reasons: dict[str, str]) -> None:
        """Takes, by the op and its line, why it is to run in PyTorch. Each is reported once."""
        new = {what: why for what, why in reasons.items() if what not in self._reported}
        if new and self.fallback == "error":
            what, why = next(iter(new.items()))
            raise Refused(
                f'{what} is not supported: {why}. Pass options={{"fallback": "warn"}} to run it '
                "in PyTorch"
            )
        if new:
            lines = [f"{what} runs in PyTorch: {why}" for what, why in new.items()]
            warnings.warn("\n".join(lines), FallbackWarning, stacklevel=2)
            self._reported.update(new)
