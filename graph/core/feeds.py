"""Matches a call's arguments to a graph's inputs, and settles their dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graph.core.schedule import Schedule
from graph.engines.arrays import check_cast, held_as
from graph.engines.base import Engine
from graph.engines.errors import GraphError
from graph.engines.tensor import FLOAT32, FLOAT64


class Feeds:
    """`declared` names the builder's inputs. Those that the outputs do not need may still be given.

    An input with no dtype of its own takes, if it is a float, the dtype that all the parameters
    share. Failing that an array keeps its own, and Python floats follow the arrays.
    """

    def __init__(self, schedule: Schedule, declared: Sequence[str]) -> None:
        self._inputs = list(schedule.inputs.values())
        self.names = tuple(leaf.name for leaf in self._inputs)
        if len(set(self.names)) < len(self.names):
            raise GraphError(f"two inputs share a name, among {', '.join(self.names)}")
        self.declared = tuple(dict.fromkeys((*declared, *self.names)))
        dtypes = {parameter.dtype for parameter in schedule.parameters.values()}
        self._model_dtype = dtypes.pop() if len(dtypes) == 1 else None

    def bind(
        self, engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[tuple[Any, np.dtype]]:
        """Each input's array, and the dtype that it is to be cast to."""
        given = self._by_name(args, kwargs)
        arrays = [engine.memory.as_array(given[name], f"input {name!r}") for name in self.names]
        bound = []
        for leaf, array in zip(self._inputs, arrays):
            dtype = held_as(array.dtype)
            if leaf.dtype is not None:
                dtype = leaf.dtype
                check_cast(array, dtype, f"input {leaf.name!r}")
            elif dtype.kind == "f" or leaf.requires_grad:
                if self._model_dtype is not None:
                    dtype = self._model_dtype
                elif dtype.kind != "f" or not hasattr(given[leaf.name], "dtype"):
                    dtype = self._widest(given, arrays)
            bound.append((array, dtype))
        return bound

    def _widest(self, given: dict[str, Any], arrays: list[Any]) -> np.dtype:
        typed = [a for name, a in zip(self.names, arrays) if hasattr(given[name], "dtype")]
        floats = {held_as(array.dtype) for array in typed if array.dtype.kind == "f"}
        return FLOAT32 if floats == {FLOAT32} else FLOAT64

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        with_unused = len(args) + len(kwargs) >= len(self.declared) > len(self.names)
        order = self.declared if with_unused else self.names
        given = dict(zip(order, args))
        problem = None
        if len(args) > len(order):
            problem = f"{len(args)} inputs were given"
        elif unknown := [name for name in kwargs if name not in self.declared]:
            problem = f"there is no input named {unknown[0]!r}"
        elif twice := [name for name in kwargs if name in given]:
            problem = f"input {twice[0]!r} was given twice"
        elif missing := [name for name in self.names if name not in given and name not in kwargs]:
            problem = f"input {missing[0]!r} is missing"
        if problem:
            raise GraphError(f"{problem}: this graph takes ({', '.join(self.names)})")
        return given | kwargs
