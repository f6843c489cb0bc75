"""Sums the gradients that reach one value, in the order that they arrive."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from graph.core.context import Context
from graph.engines.tensor import Spec, Tensor


class SparseGradient(ABC):
    """A gradient that is zero in most places, such as a slice's or an embedding's. Many of them
    share one dense tensor, where each would otherwise fill its own with zeros."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @abstractmethod
    def add_to(self, ctx: Context, total: Tensor) -> None:
        """Adds itself, in place, to a contiguous tensor of its spec."""


class Window(SparseGradient):
    """`grad` in the view `select(total)`. If that view is one unbroken range of a single axis,
    `span` is (axis, start, stop)."""

    def __init__(
        self,
        spec: Spec,
        grad: Tensor,
        select: Callable[[Tensor], Tensor],
        span: tuple[int, int, int] | None,
    ) -> None:
        super().__init__(spec)
        self.grad, self.select, self.span = grad, select, span

    def add_to(self, ctx: Context, total: Tensor) -> None:
        view = self.select(total)
        ctx.map("add", view, view, self.grad)


def _tiling(parts: list[SparseGradient]) -> list[Window]:
    """The parts, if they are windows that cover every element exactly once."""
    windows = [part for part in parts if isinstance(part, Window) and part.span]
    if len(windows) < len(parts):
        return []
    spans = sorted(window.span for window in windows if window.span)
    axis, reached = spans[0][0], 0
    for span in spans:
        if span[:2] != (axis, reached):
            return []
        reached = span[2]
    return windows if reached == parts[0].spec.shape[axis] else []


class GradientSums:
    """The gradients of a backward pass that have yet to be used, by slot."""

    def __init__(self) -> None:
        self._dense: dict[int, Tensor] = {}
        self._parts: dict[int, list[SparseGradient]] = {}

    def add(self, ctx: Context, slot: int, grad: Tensor | SparseGradient) -> None:
        if not isinstance(grad, Tensor):
            self._parts.setdefault(slot, []).append(grad)
        elif (earlier := self._dense.get(slot)) is None:
            self._dense[slot] = grad
        else:
            self._dense[slot] = ctx.map("add", ctx.empty(grad.shape, grad.dtype), earlier, grad)

    def take(self, ctx: Context, slot: int) -> Tensor | None:
        dense = self._dense.pop(slot, None)
        if slot not in self._parts:
            return dense
        return densify(ctx, self._parts.pop(slot), dense)

    def add_into(self, ctx: Context, slot: int, total: Tensor) -> None:
        """Like `take`, but adds the gradient to a contiguous tensor, in place."""
        if (dense := self._dense.pop(slot, None)) is not None:
            ctx.map("add", total, total, dense)
        for part in self._parts.pop(slot, ()):
            part.add_to(ctx, total)

    def clear(self) -> None:
        self._dense.clear()
        self._parts.clear()


def densify(ctx: Context, parts: list[SparseGradient], dense: Tensor | None = None) -> Tensor:
    total = ctx.empty(*parts[0].spec)
    if dense is None and (windows := _tiling(parts)):
        for window in windows:
            ctx.copy(window.select(total), window.grad)
    else:
        # It starts as a copy, since other gradients may share `dense`.
        ctx.copy(total, 0 if dense is None else dense)
        for part in parts:
            part.add_to(ctx, total)
    return total
