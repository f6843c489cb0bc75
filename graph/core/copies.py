"""Copies and pickles of values, however deep the graph behind them is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graph.core.parameter import Parameter
from graph.core.schedule import reachable
from graph.core.scope import Scope, with_holders
from graph.core.value import Value


class AfterValues:
    """Stands for `item` among the arguments of a `__reduce__`. All that `values` were computed from
    is copied first, in order, so that no value's copy recurses into its operands. The copies keep
    their paths, even if the modules are not copied."""

    def __init__(self, item: Any, values: Sequence[Value]) -> None:
        self._item, self._values = item, values

    def __reduce__(self) -> tuple[Any, ...]:
        values = reachable(self._values)
        places = [it.place if isinstance(it, Parameter) else it.scope for it in values]
        holders = [(scope, scope.holders) for scope in with_holders(filter(None, places))]
        return _placed, (values, holders, self._item)


def _placed(values: list[Value], holders: list[tuple[Scope, Any]], item: Any) -> Any:
    for scope, own in holders:
        scope.holders = own
    return item
