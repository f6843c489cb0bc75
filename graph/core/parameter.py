"""Parameters, which train, with their gradients; and buffers, which last but do not train."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from graph.core.scope import Scope
from graph.core.state import State
from graph.core.transaction import Access, transaction
from graph.core.value import Value
from graph.engines.arrays import as_array, check_cast, has_own_dtype, held_as
from graph.engines.base import Counter
from graph.engines.dtypes import FLOAT32, is_float, kind_of
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape


class Parameter(Value):
    """A copy of `data` that graphs share and optimizers update.

    A bfloat16, float32 or float64 array keeps its dtype, and anything else becomes float32.
    """

    marks_rows = False
    """Whether its gradient is -0.0 in the rows that were not looked up, as `rows.py` explains."""

    def __init__(self, data: Any, name: str | None = None, requires_grad: bool = True) -> None:
        if not isinstance(name, str | None):
            raise GraphError(f"a parameter's second argument is its name, so text, not {name!r}")
        self.place = Scope()
        self.short_name = "parameter"
        """What it is called while it has neither a name of its own nor a path in a module."""
        super().__init__(None, (), name or "")
        array = as_array(data, f"parameter {self.name!r}")
        exact = self._keeps_dtype(array.dtype, has_own_dtype(data))
        self.state = State.of(array, held_as(array.dtype) if exact else FLOAT32)
        self.version = Counter()
        """Counts updates, so that a backward can tell that its forward saw other values."""
        self.grad_state: State | None = None
        self.grad_waits = False
        """Its gradient has changed since an optimizer last used it."""
        self._requires_grad = bool(requires_grad)
        self.spare_grad: State | None = None
        """The last gradient's memory, which the next one reuses unless the user was given it."""

    @staticmethod
    def _keeps_dtype(dtype: np.dtype, from_array: bool) -> bool:
        return kind_of(dtype) == "f" and from_array

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} {self.shape} {self.dtype}>"

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle is a new parameter with these values, and no gradient. It keeps its
        place in the order of creation."""
        fields = vars(self) | {"grad_state": None, "spare_grad": None, "marks_rows": False}
        del fields["version"]
        return fields

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(fields | {"version": Counter()})

    def __copy__(self) -> Parameter:
        return copy.deepcopy(self)

    def all_names(self) -> set[str]:
        """Its name, the one that it would have outside any model, and its keys in state dicts."""
        return {self.name, self.place.name or self.short_name, *self.place.state_dict_keys()} - {""}

    @property
    def name(self) -> str:
        """The name that it was given, or else its path in its model, such as "layers.0.weight"."""
        return self.place.path() or self.short_name

    @name.setter
    def name(self, name: str) -> None:
        self.place.name = name

    @property
    def shape(self) -> Shape:
        return self.state.tensor.shape

    @property
    def dtype(self) -> np.dtype:
        return self.state.tensor.dtype

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        if flag and not is_float(self.dtype):
            raise GraphError(f"{self.name!r} is {self.dtype}, and only floats have gradients")
        if bool(flag) != self._requires_grad:
            self._requires_grad = bool(flag)
            self.state.changed()

    @property
    def data(self) -> Any:
        """The values themselves. Assigning copies in place."""
        return self.state.array

    @data.setter
    @transaction(lambda self: Access(writes=frozenset([id(self)])), one_caller=False)
    def data(self, given: Any) -> None:
        array = self._checked(given, "data")
        self.version.cell.value += 1
        self.state.write(array)

    @property
    def grad(self) -> Any:
        """The sum of the gradients since it was last None. Later passes add into this very array,
        but none writes to it again once `grad` has been set to None."""
        if self.grad_state is None:
            return None
        self.spare_grad = None
        return self.grad_state.array

    @grad.setter
    def grad(self, given: Any) -> None:
        if given is None:
            self.grad_state = None
        elif self.grad_state is None or given is not self.grad_state.array:
            state = State(self.shape, self.dtype, self.state.engine)
            state.write(self._checked(given, "grad"))
            self.grad_state = self.spare_grad = state
        self.grad_waits = given is not None

    @property
    def no_gradient(self) -> float:
        """What its gradient is where nothing has reached it."""
        return -0.0 if self.marks_rows else 0.0

    def mark_rows(self, flag: bool) -> None:
        if flag != self.marks_rows:
            self.marks_rows = flag
            self.state.moves += 1  # so that every plan that uses it is made again
            self.state.changed()

    def _checked(self, given: Any, field: str) -> Any:
        what = f"the new {field} of {self.name!r}"
        engine = self.state.engine
        array = engine.memory.as_array(given, what) if engine else as_array(given, what)
        if array.shape != self.shape:
            raise GraphError(f"{what} has shape {array.shape}, not {self.shape}")
        check_cast(array, self.dtype, what)
        return array


def check_dtypes(made_with: Mapping[Parameter, np.dtype], what: str) -> None:
    """Refuses to run `what` on parameters that `Module.to` has converted since it was made."""
    for p, dtype in made_with.items():
        if p.dtype != dtype:
            raise GraphError(
                f"{p.name!r} was converted from {dtype} to {p.dtype} after this {what} was made: "
                f"make a new {what}"
            )


class Buffer(Parameter):
    """A module's state that does not train, such as running statistics. It may hold integers or
    bools. `parameters` leaves it out, and so does `state_dict` unless it is `persistent`."""

    def __init__(self, data: Any, name: str | None = None, persistent: bool = True) -> None:
        super().__init__(data, name, requires_grad=False)
        self.persistent = bool(persistent)
        self.is_counter = False
        """It counts a batch norm's batches. Older files, ours and PyTorch's, have no such count."""

    @property
    def optional(self) -> bool:
        """Whether a state dict or a file may lack it."""
        return self.is_counter or not self.persistent

    @staticmethod
    def _keeps_dtype(dtype: np.dtype, from_array: bool) -> bool:
        return kind_of(dtype) != "f" or from_array
