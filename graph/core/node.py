"""The base class of users' own nodes."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from graph.core.saver import Saver
from graph.engines.arrays import as_dtype, check_shape
from graph.engines.errors import GraphError


class NoVjpError(GraphError):
    """`ops.grad` met a node that gives its gradient only on arrays."""


class Node:
    """A differentiable function of arrays, written in Python.

    Define `forward(self, *inputs)`, and `backward(self, grad, *inputs)` with one gradient, or None
    for zero, for each input. To be compiled, also define `infer(self, *specs) -> (shape, dtype)`.
    Inputs and `grad` are read-only, and the graph copies what a node returns. Numbers and symbolic
    sizes arrive as Python numbers, in `infer` too, where each array is a spec with a `shape` and a
    `dtype`. To train a parameter, give it to `Builder.add` as an input. The shape of the result may
    depend on the data, but such a node cannot be compiled. An exception from a node keeps its type,
    and gets a note with the node's name. Outside a graph a node works on ordinary arrays.

    For `ops.grad` to pass through it, also define `vjp(self, grad, *inputs)`: `backward` again, on
    values and in ops. It is called while the graph is built, so nothing is saved yet.

    For a node that is added with `outputs=n`, forward returns a tuple of n arrays, `grad` is a
    tuple of n gradients, and infer returns n pairs. The gradient is zeros for a float output that
    the loss does not use, and None for an output of integers or bools.
    """

    needs_inputs = True
    """If False the graph does not keep the inputs, and `backward` gets None in their place."""

    # Class-level defaults, so that a subclass need not call __init__.
    saver: Saver | None = None
    _name: str | None = None
    _saved: tuple[Any, ...] = ()

    def __init__(self, name: str | None = None) -> None:
        self._name = name

    def __getstate__(self) -> Any:
        """A copy has no saves, and gets its saver from the graph that runs it."""
        state: Any = super().__getstate__()
        fields, slots = state if isinstance(state, tuple) else (state, None)
        fields = {key: it for key, it in (fields or {}).items() if key not in ("saver", "_saved")}
        return fields if slots is None else (fields, slots)

    @property
    def name(self) -> str:
        return self._name or type(self).__name__

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise GraphError(f"{type(self).__name__} defines no forward")

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        raise GraphError(f"{type(self).__name__} defines no backward")

    def vjp(self, *args: Any, **kwargs: Any) -> Any:
        raise NoVjpError(
            f"ops.grad cannot differentiate a backward that works on arrays: give "
            f"{type(self).__name__} a method vjp(self, grad, *inputs) that returns the same "
            "gradients as values, or write the node as a function of ops"
        )

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        raise GraphError(
            f"{type(self).__name__} needs infer(self, *specs) -> (shape, dtype) to be compiled"
        )

    def set_saver(self, saver: Saver | None) -> None:
        self.saver = saver

    def save_for_backward(self, *arrays: Any) -> None:
        """Keeps arrays alive, across a reset too, until this node's backward has run.

        In a graph each call adds to `saved`. Outside one nothing marks the end of a pass, so each
        call replaces it. Where no backward will follow, it keeps nothing."""
        if self.saver is None:
            self._saved = arrays
        else:
            self.saver.save(*arrays)

    @property
    def saved(self) -> tuple[Any, ...]:
        return self._saved if self.saver is None else self.saver.saved

    def empty(self, shape: Any, dtype: Any = "float32") -> Any:
        """An uninitialised step block, which lives until this node's backward ends or the next
        forward starts. It is not pinned, so save it if backward reads it: a reset would kill it."""
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
        check_shape(sizes, "the array asked of empty")
        dtype = as_dtype(dtype, "the array asked of empty")
        if self.saver is None:
            return np.empty(sizes, dtype)
        return self.saver.empty(sizes, dtype)
