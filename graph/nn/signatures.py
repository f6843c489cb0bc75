"""Lets a layer keep its signature of release 0.1, and take PyTorch's order and names too."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

Init = Callable[..., None]


def also_takes(*by_position: str, **other_names: str) -> Callable[[Init], Init]:
    """The keyword options `by_position` may follow the positional arguments, in that order.
    `other_names` maps PyTorch's name of an argument to ours."""

    def decorate(init: Init) -> Init:
        declared = inspect.signature(init).parameters.values()
        count = sum(it.kind is it.POSITIONAL_OR_KEYWORD for it in declared)

        @functools.wraps(init)
        def adapted(*args: Any, **kwargs: Any) -> None:
            moved = dict(zip(by_position, args[count:]))
            renamed = {
                ours: kwargs.pop(name) for name, ours in other_names.items() if name in kwargs
            }
            init(*args[:count], *args[count + len(moved) :], **moved, **renamed, **kwargs)

        return adapted

    return decorate
