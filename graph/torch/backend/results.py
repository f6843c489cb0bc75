"""How a region's results lie in memory, and which of them share it.

A plan writes each of its outputs to a new tensor. A result that views an input, or that shares
memory with another result, is therefore taken afterwards as a real view, which autograd knows of.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.overrides import handle_torch_function

from graph.torch.ir.program import Var, View, map_leaves
from graph.torch.trace.aliasing import Alias
from graph.torch.trace.modes import FUNCTION_HANDLERS, handles
from graph.torch.trace.recording import Recorder
from graph.torch.trace.symbols import Numbers, Symbols, expression, is_expression


class Source(NamedTuple):
    """Where one result comes from."""

    position: int
    """Among the region's tensors, then the plan's outputs, and then the numbers."""
    views: tuple[tuple[View, bool], ...] = ()
    """The views that lead from there to it, each with whether it is detached."""

    def take(self, items: Sequence[Any]) -> Any:
        item = items[self.position]
        for view, detached in self.views:
            item = view(item.detach() if detached else item)
        return item


@dataclass
class Results:
    sources: list[Source]
    strides: list[tuple[Any, ...]]
    """The strides of each output that the traced function returns."""
    tracked: list[bool]
    """For each of the region's tensors, whether autograd has recorded a write to it."""
    grad_enabled: bool
    """The mode that the region leaves."""
    symbols: Symbols
    _returned: Any = None

    def take_returned(self) -> tuple[list[torch.Tensor], list[Any]]:
        """What the traced function is to return: the outputs, and the numbers."""
        returned, self._returned = self._returned, None
        return returned

    def specialise(self, numbers: Numbers) -> Results:
        def plain(item: Any) -> Any:
            if isinstance(item, Var):
                return replace(item, shape=tuple(map(plain, item.shape)))
            return self.symbols.function([item])(numbers)[0] if is_expression(item) else item

        sources = [
            it._replace(views=tuple((map_leaves(plain, view), flag) for view, flag in it.views))
            for it in self.sources
        ]
        strides = [tuple(map(plain, it)) for it in self.strides]
        return replace(self, sources=sources, strides=strides)


def describe_results(
    results: Sequence[Any], inputs: Sequence[torch.Tensor], histories: Sequence[Any]
) -> Results:
    """Call it at the end of the traced function. `histories` has each input's first `grad_fn`."""
    return handle_torch_function(describe_results, (), results, inputs, histories)


@handles(FUNCTION_HANDLERS, describe_results)
def _describe(
    recorder: Recorder,
    results: Sequence[Any],
    inputs: Sequence[torch.Tensor],
    histories: Sequence[Any],
) -> Results:
    tensors = {id(t): recorder.fake(t) for t in results if isinstance(t, torch.Tensor)}
    sharing = Counter([recorder.alias(t).root for t in tensors.values()])
    positions = {recorder.alias(t): at for at, t in enumerate(inputs)}
    outputs: list[torch.Tensor] = []

    def source_of(t: torch.Tensor) -> Source:
        alias, root = recorder.alias(t), recorder.root_of(t)
        start = alias.root
        alone = sharing[start] == 1 and is_non_overlapping_and_dense_or_false(t)
        if start not in positions and (alone or recorder.alias(root) is not start):
            start, root = alias, t
        if start not in positions:
            positions[start] = len(inputs) + len(outputs)
            outputs.append(root)
        return Source(positions[start], _views(start, alias))

    found = {key: source_of(t) for key, t in tensors.items()}
    numbers = [it for it in results if id(it) not in tensors]
    later = iter(range(len(inputs) + len(outputs), len(inputs) + len(outputs) + len(numbers)))
    return Results(
        [found[id(it)] if id(it) in found else Source(next(later)) for it in results],
        [tuple(map(expression, t.stride())) for t in outputs],
        [t.grad_fn is not history for t, history in zip(inputs, histories)],
        torch.is_grad_enabled(),
        recorder.symbols,
        (outputs, numbers),
    )


def _views(start: Alias, alias: Alias) -> tuple[tuple[View, bool], ...]:
    if alias is start:
        return ()
    assert alias.source is not None and alias.view is not None
    return (*_views(start, alias.source), (alias.view, alias.detached))
