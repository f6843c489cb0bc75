"""Module: a part of a model, which holds parameters, buffers and other modules."""

from __future__ import annotations

import copy
import reprlib
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from graph.core.access import ids
from graph.core.parameter import Buffer, Parameter
from graph.core.scope import Scope, joined
from graph.core.transaction import Access, transaction
from graph.core.value import Value
from graph.engines.arrays import held_as
from graph.engines.dtypes import is_float
from graph.engines.errors import GraphError
from graph.nn.conversion import to, to_bfloat16, to_float32, to_float64
from graph.nn.initialisation import ParameterMaker
from graph.nn.members import (
    COLLECTIONS,
    Places,
    check_key,
    checked,
    find_members,
    move_members,
    once_each,
)
from graph.nn.old_pickles import added_fields
from graph.nn.scoping import in_scope, note_assignment, note_read, scope_methods
from graph.nn.state_dict import UnmatchedKeys, load
from graph.ops.arguments import check_bool

_NOT_GIVEN: Any = object()


class Module(ParameterMaker):
    """Subclass it, assign parameters and modules as attributes, and write `forward`. Those inside
    plain lists, tuples and dicts count too, but not those inside other objects.

    `name` stands in place of the module's path in the names of its parameters and nodes, but not
    in `state_dict`. `dtype` is that of the parameters that it makes.
    """

    # Its own records stay out of `vars`, which holds only what a subclass put there.
    __slots__ = ("__dict__", "__weakref__", "_module_places", "_module_scope")

    name: str | None = None
    _shown: tuple[str, ...] = ()
    """The attributes that `repr` gives."""
    _unset_buffers: Mapping[str, bool] = {}
    """The buffers that were registered as None, with whether each is persistent."""
    _module_scope: Scope
    _module_places: Places

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        # Set up here, so that a subclass need not call __init__.
        self = super().__new__(cls)
        object.__setattr__(self, "_module_scope", Scope())
        object.__setattr__(self, "_module_places", {})
        # A class in the style of release 0.1, which has `__call__` in place of `forward`, keeps the
        # names that its parameters had there.
        self._module_scope.kind = cls.__name__
        self._module_scope.flat = cls.__call__ is not Module.__call__
        return self

    def __init__(self, name: str | None = None, dtype: Any = _NOT_GIVEN) -> None:
        if name is not None:
            self.name, self._module_scope.name = name, str(name)
        if dtype is _NOT_GIVEN:  # release 0.1 required it, so this class is a newer one
            self._module_scope.flat = False
            return
        self._dtype = held_as(dtype, type(self).__name__)
        if not is_float(self._dtype):
            raise GraphError(f"{type(self).__name__}: parameters are floats, not {dtype}")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        scope_methods(cls)

    @in_scope
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Makes the module's values. It runs when the graph is written, and not at each step. So
        the graph raises if an attribute that it read is assigned later, or only warns if the module
        has been called again since."""
        raise GraphError(f"{type(self).__name__} defines no forward")

    def __getattribute__(self, field: str) -> Any:
        item = object.__getattribute__(self, field)
        if field in object.__getattribute__(self, "__dict__"):
            note_read(object.__getattribute__(self, "_module_scope"), field, item)
        return item

    def __setattr__(self, field: str, item: Any) -> None:
        old = vars(self).get(field)
        if isinstance(old, Buffer) and not isinstance(item, Parameter | None):
            if isinstance(item, Value):
                raise GraphError(
                    f"{old.name!r} is a buffer, and assigning a value would drop it: "
                    "give its next value to b.build(..., updates={buffer: value})"
                )
            old.data = item
            return
        if field in self._unset_buffers and not isinstance(item, Value | None):
            item = Buffer(item, persistent=self._unset_buffers[field])
        super().__setattr__(field, item)
        if item is not old:
            note_assignment(self._module_scope, field, item)
        if any(isinstance(it, (Module, Parameter, *COLLECTIONS)) for it in (old, item)):
            self._find_members()

    def __delattr__(self, field: str) -> None:
        super().__delattr__(field)
        note_assignment(self._module_scope, field, None)
        self._find_members()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not a member of this module's parents, unless they are copied with it."""
        return vars(self) | {"_module_scope": self._module_scope}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        fields = dict(state)
        if "_module_scope" in fields:
            object.__setattr__(self, "_module_scope", fields.pop("_module_scope"))
        else:
            fields |= added_fields(type(self), fields)
            self._module_scope.name = fields.get("name")
        vars(self).update(fields)
        self._find_members()

    def __copy__(self) -> Self:
        twin, scope = type(self).__new__(type(self)), copy.deepcopy(self._module_scope)
        scope.attributes.clear()
        twin.__setstate__(self.__getstate__() | {"_module_scope": scope})
        return twin

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        lines = [self.extra_repr()] if self.extra_repr() else []
        children = [f"({key}): {child!r}" for key, child in self._members_of(Module)]
        body = "\n".join(lines + children)
        if children or "\n" in body:
            body = f"\n{textwrap.indent(body, '  ')}\n"
        return f"{type(self).__name__}({body})"

    def extra_repr(self) -> str:
        """The options that `repr` gives."""
        options = {field: getattr(self, field) for field in self._shown}
        if "bias" in options and not isinstance(options["bias"], bool):
            options["bias"] = options["bias"] is not None
        return ", ".join(f"{field}={option!r}" for field, option in options.items())

    def register_buffer(self, name: str, data: Any, persistent: bool = True) -> None:
        """Makes `data` a Buffer. An array that is later assigned to that attribute is copied in."""
        check_key(self, name)
        if data is None:
            self._unset_buffers = {**self._unset_buffers, name: persistent}
        setattr(self, name, None if data is None else Buffer(data, persistent=persistent))

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        check_key(self, name)
        setattr(self, name, None if param is None else checked(self, param, Parameter))

    def add_module(self, name: str, module: Module) -> None:
        check_key(self, name)
        setattr(self, name, checked(self, module, Module))

    def named_children(self) -> list[tuple[str, Module]]:
        return once_each(self._members_of(Module))

    def children(self) -> list[Module]:
        return [child for _, child in self.named_children()]

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, as "", and all below it. One that is shared comes once."""
        return once_each(self._descendants())

    def modules(self) -> list[Module]:
        return [module for _, module in self.named_modules()]

    def named_parameters(self, *, recurse: bool = True) -> list[tuple[str, Parameter]]:
        """Frozen ones too. One that is tied comes once, under its first key."""
        return once_each(it for it in self._all_state(recurse) if not isinstance(it[1], Buffer))

    def parameters(self, *, recurse: bool = True) -> list[Parameter]:
        return [p for _, p in self.named_parameters(recurse=recurse)]

    def named_buffers(self, *, recurse: bool = True) -> list[tuple[str, Buffer]]:
        return once_each(it for it in self._all_state(recurse) if isinstance(it[1], Buffer))

    def buffers(self, *, recurse: bool = True) -> list[Buffer]:
        return [buffer for _, buffer in self.named_buffers(recurse=recurse)]

    @transaction(
        lambda self: Access(reads=ids(self._persistent_state().values())), one_caller=False
    )
    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the parameters and the persistent buffers, under PyTorch's keys."""
        return {key: p.state.read() for key, p in self._persistent_state().items()}

    @transaction(
        lambda self: Access(writes=ids(self._persistent_state().values())), one_caller=False
    )
    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> UnmatchedKeys:
        """Copies the arrays in place, so graphs and steps that exist see them. Unless `strict`,
        keys that only one side has are passed over and returned. An error changes nothing."""
        what = f"{type(self).__name__}.load_state_dict"
        return load(self._persistent_state(), state, strict, what)

    @property
    def training(self) -> bool:
        """False while the module is held in evaluation. Otherwise it follows its graph's mode."""
        self._module_scope.mode_reads += 1
        return not self._module_scope.evaluating

    @training.setter
    def training(self, flag: bool) -> None:
        scope = self._module_scope
        if scope.branches_on_mode and scope.in_a_graph and scope.evaluating == bool(flag):
            warnings.warn(
                f"{type(self).__name__}.forward reads self.training, and the graphs that exist "
                "keep the branch that it took: build a new one to take the other",
                stacklevel=2,
            )
        scope.evaluating = not flag

    def train(self, mode: bool = True) -> Self:
        """Sets `training` here and below. Graphs and steps that exist follow at their next call."""
        # A plain assignment would raise in a subclass that is a frozen dataclass.
        object.__setattr__(self, "training", check_bool(mode, "train: mode"))
        for child in self.children():
            if not any(module is self for module in child.modules()):
                child.train(mode)  # its class may override this, to keep a part frozen
            else:  # it links back here, so its `train` would never end
                for module in child.modules():
                    module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for _, p in self.named_parameters():
            p.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for p in self.parameters():
            if set_to_none:
                p.grad = None
            elif p.grad_state is not None:
                p.grad = np.full(p.shape, p.no_gradient, p.dtype)

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Calls `fn` on each module below this one, children first, and then on this one."""
        for _, module in once_each(self._descendants(children_first=True)):
            fn(module)
        return self

    def _find_members(self) -> list[tuple[str, Module | Parameter]]:
        """Its direct modules and parameters. It also records their keys, for their names."""
        found = find_members(self, Module)
        places = dict.fromkeys(
            (key, it._module_scope if isinstance(it, Module) else it.place) for key, it in found
        )
        move_members(self._module_scope, self._module_places, places)
        return found

    def _members_of(self, kind: type) -> list[tuple[str, Any]]:
        return [(key, it) for key, it in self._find_members() if isinstance(it, kind)]

    def _descendants(
        self, path: str = "", above: tuple[int, ...] = (), children_first: bool = False
    ) -> Iterator[tuple[str, Module]]:
        """A shared module comes under each of its keys. A link back to a holder is not followed."""
        above = (*above, id(self))
        if not children_first:
            yield path, self
        for key, child in self._members_of(Module):
            if id(child) not in above:
                yield from child._descendants(joined(path, key), above, children_first)
        if children_first:
            yield path, self

    def _all_state(self, recurse: bool = True) -> Iterator[tuple[str, Any]]:
        """In PyTorch's order: a module's parameters, its buffers, and then its children's."""
        for path, module in self._descendants() if recurse else [("", self)]:
            own = sorted(module._members_of(Parameter), key=lambda it: isinstance(it[1], Buffer))
            yield from ((joined(path, key), p) for key, p in own)

    def _persistent_state(self) -> dict[str, Parameter]:
        return {key: p for key, p in self._all_state() if not isinstance(p, Buffer) or p.persistent}

    def _named(self, value: Value) -> Value:
        value.name = self.name or value.name
        return value

    # These come last, since `float` hides the built-in from the annotations below it.
    to, bfloat16, float, double = to, to_bfloat16, to_float32, to_float64
