"""Which tensors are a model's parameters, gradients and optimizer state, and whose they are."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from arena.diagnostics.sites import Note
from arena.diagnostics.usage import GRADIENTS, OPTIMIZER_STATE, PARAMETERS

Roles = Iterable[tuple[Any, Note]]
"""Where two tensors share a block, the later one's note counts."""


class Paths:
    """The path of each module of one model. It keeps none of them alive.

    A loop may enter `track` at every step, so the paths are worked out again only after a change.
    """

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.by_id: dict[int, str] = {}
        self._layout: list[int] = []
        self._gradient_notes: dict[int, Note] = {}

    def modules(self, model: Any) -> list[Any]:
        """The model and all under it, each once. It brings `by_id` up to date."""
        modules, seen = [model], {id(model), id(None)}
        for module in modules:
            for child in module._modules.values():
                if id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
        if (layout := [*map(id, modules)]) != self._layout:
            named = model.named_modules(prefix=self.prefix)
            self.by_id = {id(module): path or type(model).__name__ for path, module in named}
            self._gradient_notes = {key: Note(GRADIENTS, it) for key, it in self.by_id.items()}
            self._layout = layout
        return modules

    def gradients(self, model: Any) -> Roles:
        """A tied parameter belongs to the module that is nearest the root, as in `roles`."""
        return [
            (grad, self._gradient_notes[id(module)])
            for module in reversed(self.modules(model))
            for parameter in module._parameters.values()
            if parameter is not None and parameter.is_leaf and (grad := parameter.grad) is not None
        ]

    def roles(self, model: Any, optimizers: Iterable[Any]) -> Iterator[tuple[Any, Note]]:
        """Buffers count as parameters."""
        owned = {
            id(tensor): (tensor, self.by_id[id(module)])
            for module in reversed(self.modules(model))
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None
        }
        for optimizer in optimizers:
            for parameter, state in getattr(optimizer, "state", {}).items():
                if id(parameter) in owned:
                    note = Note(OPTIMIZER_STATE, owned[id(parameter)][1])
                    yield from ((it, note) for it in tree_leaves(state) if torch.is_tensor(it))
        yield from self.gradients(model)
        yield from ((tensor, Note(PARAMETERS, path)) for tensor, path in owned.values())
