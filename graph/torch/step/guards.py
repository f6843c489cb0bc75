"""What a trace assumes of the model, and which of a step's traces holds for a call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from graph.torch.errors import Refused
from graph.torch.step import snapshot
from graph.torch.step.arguments import as_input, mode_facts
from graph.torch.step.parameters import Borrowed, Memory
from graph.torch.step.snapshot import Fact
from graph.torch.trace.nesting import Nesting
from graph.torch.trace.tracing import Trace

_MEMBERS = {"_parameters": "a parameter", "_buffers": "a buffer", "_modules": "a submodule"}
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_TENSOR_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"


class Guarded:
    """A trace, the parameters that stand for the tensors that it captured, and its guards.

    `broken` gives the first fact that does not hold now. A mode, such as `train()`, may come back.
    After any other change the trace is of no more use.
    """

    def __init__(self, trace: Trace, arguments: int, memory: Memory, trains: bool) -> None:
        self.trace, self.trains = trace, trains
        self.arguments = arguments
        """How many of the program's inputs are tensors of the arguments."""
        self.written = [t for at, t in enumerate(trace.captured, arguments) if at in trace.written]
        """The captured tensors that the function writes in place."""
        self.checked_at = -1
        """`Memory.version` when it last passed the checks of `training_checks.py`."""
        self.borrowed = [memory.borrow(t) for t in trace.captured]
        """None for a captured tensor that is instead fed as an input at each call."""
        self.parameters: list[Borrowed] = [p for p in self.borrowed if p is not None]
        for p in self.parameters:
            p.name = trace.paths.get(id(p.tensor), "")
        self.fed_tensors = fed = [t for t, p in zip(trace.captured, self.borrowed) if p is None]
        if negated := [t for t in fed if t.is_neg()]:
            raise Refused(f"{self.name(negated[0])} is a negated view: use its resolve_neg()")
        self.fed = [*map(as_input, fed)]
        self.fixed: list[int] = []
        """The positions of the floats whose values its graphs contain."""
        lasting = [snapshot.memory(t, f"the memory of {self.name(t)}") for t in fed]
        lasting, modes = [*self._structure(), *lasting], [*self._modes()]
        self.broken, self._mode_ids = snapshot.snapshot(lasting + modes), set(map(id, modes))

    def name(self, t: torch.Tensor) -> str:
        path = self.trace.paths.get(id(t))
        return repr(path) if path else f"a tensor of shape {tuple(t.shape)}"

    def lasting_change(self) -> str | None:
        if (fact := self.broken()) and id(fact) not in self._mode_ids:
            return f"{fact.what} changed"
        if outdated := [p for p in self.parameters if p.outdated]:
            return f"the shape, layout, dtype or device of {self.name(outdated[0].tensor)} changed"
        return None

    def mismatch(self, nesting: Nesting, leaves: Sequence[Any]) -> str | None:
        """Why the trace does not hold for this call, or None if it does."""
        if fact := self.broken():
            return f"{fact.what} changed"
        if self.trace.accepts(nesting, leaves):
            return None
        if nesting != self.trace.nesting:
            return (
                "an argument that is neither a tensor nor a float changed (to make a number an "
                "input, pass it as one of those)"
            )
        if self.trace.carried() is None:
            return "an attribute that the function assigns changed its shape or type"
        return "the function depends on a size, a dtype or a float of its arguments, which changed"

    def _modes(self) -> Iterator[Fact]:
        yield from mode_facts(self.trains, self.trace.device)
        for module in self.trace.modules:
            what = f"the mode of {self._path(module)}"
            if isinstance(module, torch.jit.ScriptModule):  # it keeps its attributes in C++
                yield snapshot.attribute(module, "training", what)
            else:
                yield snapshot.entry(vars(module), "training", what)
        for t in self.trace.captured:
            if t.is_floating_point():
                yield snapshot.attribute(t, "requires_grad", f"requires_grad of {self.name(t)}")

    def _structure(self) -> Iterator[Fact]:
        assigned = {(id(slot.holder), slot.name) for slot in self.trace.slots}
        changing = {holder for holder, _ in assigned}
        captured = set(map(id, self.trace.captured))

        def member(holder: dict[str, Any], name: str, what: str) -> Iterator[Fact]:
            if (id(holder), name) in assigned:
                return
            yield snapshot.entry(holder, name, what)
            item: Any = holder.get(name)
            if id(item) in changing:
                yield from [fact for key in item for fact in member(item, key, what)]
            elif isinstance(item, dict | list):
                yield snapshot.contents(item, what)

        for name in _HOOKS:
            yield snapshot.contents(getattr(nn.modules.module, f"_global{name}"), "a global hook")
        for module in self.trace.modules:
            own, path = vars(module), self._path(module)
            for name, kind in _MEMBERS.items():
                yield from member(own, name, f"{kind} of {path}")
            for name in _HOOKS:
                yield from member(own, name, f"a hook of {path}")
            yield snapshot.entry(own, "forward", f"the forward of {path}")
            for name in _options_of(module):
                yield from member(own, name, f"the option {name!r} of {path}")
            for name, item in own.items():
                if name not in _MEMBERS and not captured.isdisjoint(map(id, _items(item))):
                    yield from member(own, name, f"the attribute {name!r} of {path}")
        for t in self.trace.captured:
            for name in _TENSOR_HOOKS if t.requires_grad else ():
                yield snapshot.attribute(t, name, f"a hook of {self.name(t)}")
                if (hooks := getattr(t, name)) is not None:
                    yield snapshot.contents(hooks, f"a hook of {self.name(t)}")

    def _path(self, module: nn.Module) -> str:
        return self.trace.paths[id(module)] or type(module).__name__


def _options_of(module: nn.Module) -> list[str]:
    """The attributes in its class's `__constants__`, such as a layer's `p`, `eps` or `momentum`."""
    kinds = type(module).__mro__
    return [
        name for it in kinds for name in vars(it).get("__constants__", ()) if name in vars(module)
    ]


def _items(item: Any) -> Any:
    if isinstance(item, dict):
        return item.values()
    return item if isinstance(item, list | tuple) else (item,)
