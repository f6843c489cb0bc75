"""Matches a call's arguments to a graph's inputs, and settles their dtypes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graph.core.leaves import Placeholder
from graph.core.schedule import Schedule
from graph.engines.arrays import check_cast, has_own_dtype, held_as
from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT32, is_float, is_narrow, promote, widened
from graph.engines.errors import GraphError
from graph.engines.instructions import call_signature
from graph.engines.tensor import Spec

_MAX_SIGNATURES = 256
Order = Callable[[tuple[Any, ...]], tuple[Any, ...]] | None
"""Puts the arrays of a call in the order of the inputs. None if they already are."""


class Shapes(NamedTuple):
    """The specs of a call's inputs, after their casts."""

    specs: tuple[Spec, ...]
    key: str
    """Equal for equal specs, and quick to hash."""


class Feeds:
    """`declared` names the builder's inputs. Those that the outputs do not need may still be given.

    An input with no dtype of its own takes, if it is a float, the dtype that all the float
    parameters share. Where they are of bfloat16 and float32, it is float32 unless it is given as
    bfloat16. Failing that an array keeps its own, and Python floats follow the arrays.
    """

    def __init__(self, schedule: Schedule, declared: Sequence[str]) -> None:
        self._inputs = list(schedule.inputs.values())
        if any(isinstance(leaf, Placeholder) for leaf in self._inputs):
            raise GraphError(
                "a value that a scan's body made is used outside it: return it from the body, "
                "in the carry or as a y"
            )
        self.names = tuple(leaf.name for leaf in self._inputs)
        if len(set(self.names)) < len(self.names):
            raise GraphError(f"two inputs share a name, among {', '.join(self.names)}")
        self.declared = tuple(dict.fromkeys((*declared, *self.names)))
        floats = [p for p in schedule.parameters.values() if is_float(p.dtype)]
        # State such as a running total is often wider than the model.
        dtypes = {p.dtype for p in [p for p in floats if p not in schedule.updates] or floats}
        self._mixes_narrow = len(dtypes) > 1 and {*map(widened, dtypes)} == {FLOAT32}
        self._model_dtype = promote(*dtypes) if len(dtypes) == 1 or self._mixes_narrow else None
        self.known: dict[Hashable, tuple[Order, Shapes]] = {}
        """By signature, the calls whose arrays are accepted whatever values they hold."""

    def bind(
        self, engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], Shapes]:
        """Each input's array, and the spec that it is to be cast to."""
        if (signature := call_signature(args, kwargs)) is None:
            signature = device_signature(engine, args, kwargs)
        if (known := self.known.get(signature)) is not None:
            order, shapes = known
            passed = (*args, *kwargs.values()) if kwargs else args
            return passed if order is None else order(passed), shapes

        positions = self._by_name(len(args), kwargs)
        passed = (*args, *kwargs.values())
        given = {name: passed[position] for name, position in positions.items()}
        arrays = [engine.memory.as_array(given[name], f"input {name!r}") for name in self.names]
        specs = []
        for leaf, array in zip(self._inputs, arrays):
            dtype = held_as(array.dtype)
            if leaf.dtype is not None:
                dtype = leaf.dtype
                check_cast(array, dtype, f"input {leaf.name!r}")
            elif is_float(dtype) or leaf.requires_grad:
                if self._model_dtype is not None:
                    dtype = dtype if self._mixes_narrow and is_narrow(dtype) else self._model_dtype
                elif not is_float(dtype) or not has_own_dtype(given[leaf.name]):
                    dtype = self._widest(given, arrays, engine)
            engine.check_dtype(dtype, f"input {leaf.name!r}")
            specs.append(Spec(array.shape, dtype))
        shapes = Shapes(tuple(specs), "".join([f"{shape}{dtype.char}" for shape, dtype in specs]))
        as_given = all(array is given[name] for name, array in zip(self.names, arrays))
        if (
            signature is not None
            and as_given
            and not any(map(_values_need_checking, arrays, specs))
        ):
            if len(self.known) == _MAX_SIGNATURES:
                self.known.clear()
            picks = [positions[name] for name in self.names]
            order = None if picks == [*range(len(passed))] else partial(_picked, picks)
            self.known[signature] = order, shapes
        return tuple(arrays), shapes

    def _widest(self, given: dict[str, Any], arrays: list[Any], engine: Engine) -> np.dtype:
        typed = [a for name, a in zip(self.names, arrays) if has_own_dtype(given[name])]
        floats = [dtype for array in typed if is_float(dtype := held_as(array.dtype))]
        return promote(*floats) if floats else engine.widest_float

    def _by_name(self, count: int, kwargs: dict[str, Any]) -> dict[str, int]:
        """Each input's position among `count` arguments and then the keywords."""
        with_unused = count + len(kwargs) >= len(self.declared) > len(self.names)
        order = self.declared if with_unused else self.names
        given = dict(zip(order, range(count)))
        problem = None
        if count > len(order):
            problem = f"{count} inputs were given"
        elif unknown := [name for name in kwargs if name not in self.declared]:
            problem = f"there is no input named {unknown[0]!r}"
        elif twice := [name for name in kwargs if name in given]:
            problem = f"input {twice[0]!r} was given twice"
        elif missing := [name for name in self.names if name not in given and name not in kwargs]:
            problem = f"input {missing[0]!r} is missing"
        if problem:
            raise GraphError(f"{problem}: this graph takes ({', '.join(self.names)})")
        return given | {name: position for position, name in enumerate(kwargs, count)}


def device_signature(engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As `call_signature`, for a call that also has arrays which the device can read now."""
    device, arrays = engine.memory.device, (*args, *kwargs.values())
    for it in arrays:
        if type(it) is not np.ndarray and (
            device.host_visible or not device.is_array(it) or device.why_unreadable(it)
        ):
            return None
    return *kwargs, *[(it.shape, it.dtype) for it in arrays]


def _picked(picks: list[int], passed: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([passed[pick] for pick in picks])


def _values_need_checking(array: Any, spec: Spec) -> bool:
    """Whether it depends on the values, and not only on the dtype, that the array is accepted."""
    if array.dtype.kind == "u" and array.itemsize == 8:
        return True
    return not is_float(spec.dtype) and not np.can_cast(array.dtype, spec.dtype)
