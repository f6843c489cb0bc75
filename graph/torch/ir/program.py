"""A PyTorch function as a list of ATen calls, none of which writes in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

import torch


class Place(NamedTuple):
    """Where in the user's program a call was made."""

    line: str = ""
    """Such as "model.py:12, in forward"."""
    path: str = ""
    """That of the module that was running, such as "layers.0.attention"."""
    checkpoints: tuple[object, ...] = ()
    """A token for each checkpoint around the call, outermost first."""

    def __str__(self) -> str:
        return f"{self.line} of {self.path}" if self.path else self.line


@dataclass(eq=False, slots=True)
class Var:
    """One tensor. Its sizes may be symbolic until its program is specialised."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    requires_grad: bool = False
    call: Call | None = field(default=None, repr=False)
    """The call that gives it. An input and a constant have none."""
    constant: torch.Tensor | None = field(default=None, repr=False)
    is_number: bool = False
    """It stands for a Python float, which takes the dtype of the tensors that it meets."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return prod(self.shape)


class Builtin:
    """An op that ATen does not have. It needs a rule, since nothing else can run it."""

    def __init__(self, name: str, effect: bool = False) -> None:
        self.name = name
        self.effect = effect
        """It runs even if nothing reads its results."""

    def __repr__(self) -> str:
        return self.name


OVERWRITE = Builtin("overwrite")
"""(x, value): `value`, whose gradient goes to `x`. It is a write that autograd does not see."""
WRITE_VIEW = Builtin("write_view")
"""(x, values, views): `x` with each value in the elements that a list of `View`s shows, each taken
of the one before. Those of several values have no element in common."""
CHECK = Builtin("check", effect=True)
"""(x, error): raises `error()` unless all of `x` is true."""


class View(NamedTuple):
    """One result of a view op. `args` holds `SOURCE` in place of the tensor that it views."""

    op: Any
    args: dict[str, Any]
    position: int

    def args_for(self, source: Any) -> dict[str, Any]:
        return map_leaves(lambda it: source if it is SOURCE else it, self.args)

    def __call__(self, source: torch.Tensor) -> torch.Tensor:
        """Any other tensor among the arguments only gives a shape, as in `expand_as`."""
        args = map_vars(lambda it: source.new_empty(()).expand(it.shape), self.args_for(source))
        return tensors_in(invoke(self.op, self.op, args))[self.position]


SOURCE = object()


@dataclass(eq=False, slots=True)
class Call:
    op: Any
    """An ATen overload, or a `Builtin`."""
    args: dict[str, Any]
    """By their names in the op's schema, in its order, and with a `Var` for each tensor."""
    results: list[Var]
    """The tensors that it returns, and then the next value of each tensor in `written`."""
    place: Place = field(default_factory=Place)
    written: tuple[str, ...] = ()
    """The arguments that the op itself writes in place, if it has no functional form."""
    on_cpu: frozenset[str] = frozenset()
    """The arguments that PyTorch had on the CPU. A graph has them all on its one device."""

    def __post_init__(self) -> None:
        for result in self.results:
            result.call = self

    @property
    def operands(self) -> list[Var]:
        return [it for it in leaves_of(self.args) if isinstance(it, Var)]

    @property
    def has_effect(self) -> bool:
        return isinstance(self.op, Builtin) and self.op.effect

    def __str__(self) -> str:
        return f"{self.op}, at {self.place}," if self.place.line else str(self.op)


@dataclass(eq=False)
class Program:
    inputs: list[Var]
    calls: list[Call]
    outputs: list[Var]

    def pruned(self) -> Program:
        """Without the calls that lead to no output and have no effect."""
        needed, kept = set(self.outputs), []
        for call in reversed(self.calls):
            if call.has_effect or not needed.isdisjoint(call.results):
                needed.update(call.operands)
                kept.append(call)
        return Program(self.inputs, kept[::-1], self.outputs)

    def copy(self, convert: Callable[[Any], Any] = lambda it: it) -> Program:
        """A program of new calls and variables, with `convert` of each size and other argument."""
        copies: dict[Var, Var] = {}

        def copy(item: Any) -> Any:
            if isinstance(item, Program):
                return item.copy(convert)
            if not isinstance(item, Var):
                return convert(item)
            if item not in copies:
                copies[item] = replace(item, shape=tuple(map(convert, item.shape)), call=None)
            return copies[item]

        calls = [
            replace(it, args=map_leaves(copy, it.args), results=[*map(copy, it.results)])
            for it in self.calls
        ]
        return Program([*map(copy, self.inputs)], calls, [*map(copy, self.outputs)])

    def __str__(self) -> str:
        names: dict[Var, _Name] = {}

        def named(item: Any) -> Any:
            return map_vars(lambda var: names.setdefault(var, _Name(f"v{len(names)}")), item)

        def typed(variables: list[Var]) -> str:
            return ", ".join(f"{named(it)}: {str(it.dtype)[6:]}{[*it.shape]}" for it in variables)

        lines = [f"inputs {typed(self.inputs)}"]
        lines += [f"{typed(it.results)} = {it.op} {named(it.args)}" for it in self.calls]
        return "\n".join([*lines, f"outputs {named(self.outputs)}"])


class _Name(str):
    __repr__ = str.__str__


def map_leaves(function: Callable[[Any], Any], item: Any) -> Any:
    """The arguments of a call, or one of them, with `function` of each item in their lists."""
    if isinstance(item, dict):
        return {name: map_leaves(function, it) for name, it in item.items()}
    if isinstance(item, View):
        return View(item.op, map_leaves(function, item.args), item.position)
    if isinstance(item, list) or type(item) in (tuple, torch.Size):
        return [map_leaves(function, it) for it in item]
    return function(item)


def map_vars(function: Callable[[Var], Any], item: Any) -> Any:
    return map_leaves(lambda it: function(it) if isinstance(it, Var) else it, item)


def for_cpu(args: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments with the CPU as any device that they name."""
    return map_leaves(lambda it: torch.device("cpu") if type(it) is torch.device else it, args)


def leaves_of(item: Any) -> Iterator[Any]:
    if isinstance(item, dict | list | tuple):
        for it in item.values() if isinstance(item, dict) else item:
            yield from leaves_of(it)
    else:
        yield item


def tensors_in(item: Any) -> list[torch.Tensor]:
    return [it for it in leaves_of(item) if isinstance(it, torch.Tensor)]


def invoke(function: Callable[..., Any], op: Any, args: dict[str, Any]) -> Any:
    """Calls `op`, or a function with its signature, on arguments that are named as in a `Call`."""
    keywords = {it.name for it in op._schema.arguments if it.kwarg_only}
    positional = [it for name, it in args.items() if name not in keywords]
    return function(*positional, **{name: args[name] for name in args if name in keywords})


def results_of(returned: Any, args: dict[str, Any], written: Sequence[str]) -> list[torch.Tensor]:
    """The tensors that stand for a call's `results`, once its op has run on `args`."""
    changed = tensors_in([args[name] for name in written])
    return [t for t in tensors_in(returned) if not any(t is it for it in changed)] + changed
