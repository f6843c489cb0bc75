"""The options of `compile_step`. They are checked at once, though the step is built much later."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from arena import parse_size
from graph.compile.step.group import whole_number
from graph.compile.update.nonfinite import NormCheck
from graph.engines.errors import GraphError
from graph.ops.arguments import check_nonnegative


class StepOptions(NamedTuple):
    max_grad_norm: float | None
    accumulate: int
    memory_budget: int | str | None
    comm: Any
    on_nonfinite: str | None
    fallback: str
    weight: Callable[..., Any] | None

    def check(self, trains: bool) -> None:
        if self.max_grad_norm is not None:
            check_nonnegative(self.max_grad_norm, "max_grad_norm")
        whole_number(self.accumulate, "accumulate")
        if self.memory_budget is not None:
            parse_size(self.memory_budget)
        NormCheck(self.on_nonfinite, bool)
        if self.fallback not in ("warn", "error"):
            raise GraphError(f'fallback must be "warn" or "error", not {self.fallback!r}')
        if not (self.weight is None or callable(self.weight)):
            raise GraphError(
                f"weight must be a function of the step's arguments, not {self.weight!r}"
            )
        names = "max_grad_norm", "comm", "on_nonfinite", "weight"
        given = [it for it in names if getattr(self, it) is not None]
        given += ["accumulate"] if self.accumulate > 1 else []
        if given and not trains:
            raise GraphError(f"{given[0]} needs an optimizer: without one the step is forward only")

    def weight_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
        assert self.weight is not None
        weight = self.weight(*args, **kwargs)
        try:
            return float(weight)
        except (TypeError, ValueError, RuntimeError):
            raise GraphError(f"weight must return one number, not {weight!r}") from None
