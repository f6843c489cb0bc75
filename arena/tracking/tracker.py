"""Learns what each block is to a model: a parameter, a gradient, optimizer state or a save."""

import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from arena import state
from arena._shim import Pin, default_module
from arena.diagnostics.holders import Tracked
from arena.diagnostics.sites import Note, module_of
from arena.diagnostics.usage import GRADIENTS, OPTIMIZER_STATE, PARAMETERS, Share
from arena.tracking import saved
from arena.tracking.saved import address_of

_FEWEST_TO_PRUNE = 4096
_after_backward = torch.autograd.Variable._execution_engine.queue_callback

_Roles = Iterable[tuple[Any, Note]]


class Tracker:
    """One for each arena. Between uses it keeps no model, optimizer, tensor or arena alive."""

    def __init__(self, arena: Any) -> None:
        arena._module_call = torch.nn.Module._wrapped_call_impl.__code__
        self._arena = weakref.ref(arena)
        self._prefixes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._notes: dict[int, Note] = {}
        self._prune_at = _FEWEST_TO_PRUNE
        self._open: list[list[tuple[Any, str]]] = []  # the modules of each open `with`
        self._traced_before = False
        self._backward = -1

    @contextmanager
    def track(self, arena: Any, model: Any) -> Iterator[Any]:
        _check_model(model)
        with ExitStack() as stack:
            stack.enter_context(arena.use("torch"))
            state.watch_peak(arena)
            modules = self._modules_of(model)
            hooks = saved.Hooks(arena, partial(self._on_unpack, arena))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack))
            stack.enter_context(register_optimizer_step_post_hook(self._on_step))
            stack.callback(self._close, arena, modules)
            self._begin(arena, modules)
            yield arena

    def _begin(self, arena: Any, modules: list[tuple[Any, str]]) -> None:
        if not self._open:
            self._traced_before = arena.trace
        self._open.append(modules)
        arena._module_paths.update((id(module), path) for module, path in modules)
        arena.trace = True

    def _close(self, arena: Any, modules: list[tuple[Any, str]]) -> None:
        self._open.remove(modules)
        default_module.set(None)
        if not self._open:
            arena._module_paths.clear()
            arena.trace = self._traced_before
        self._note(arena, self._roles(modules))

    def _modules_of(self, model: Any) -> list[tuple[Any, str]]:
        """A model is named by its class. The paths of every model but the first start with that."""
        if model not in self._prefixes:
            name, taken = type(model).__name__, set(self._prefixes.values())
            names = ("", name, *(f"{name}#{n}" for n in range(2, len(taken) + 2)))
            self._prefixes[model] = next(it for it in names if it not in taken)
        # A stack knows its module by the address of the path.
        return [
            (module, sys.intern(path or type(model).__name__))
            for path, module in model.named_modules(prefix=self._prefixes[model])
        ]

    # ---- PyTorch calls these ----

    def _on_step(self, optimizer: Any, *_: object) -> None:
        self._optimizers.add(optimizer)
        for modules in self._open:
            self._note(self._arena(), self._roles(modules))

    def _on_unpack(self, arena: Any, pin: Pin | None) -> None:
        backward = torch._C._current_graph_task_id()
        if backward < 0:  # the user is reading a node's attribute
            return
        if backward != self._backward:
            self._backward = backward
            _after_backward(partial(self._on_backward_end, arena))
        if pin is not None:
            # No module is being called, so what the node allocates counts for the one that saved.
            default_module.set(module_of(arena, pin._label_number))
            if arena.recordings:
                _note_node(arena, pin, torch._C._current_autograd_node().name())

    def _on_backward_end(self, arena: Any) -> None:
        default_module.set(None)
        for modules in self._open or [*map(self._modules_of, self._prefixes)]:
            self._note(arena, _gradients(_parameters(modules)))

    # ---- Notes. They go by block id, so they also hold for the time before they were made. ----

    def _roles(self, modules: list[tuple[Any, str]]) -> _Roles:
        """Where two tensors share a block, the later one has the last word."""
        parameters = _parameters(modules)
        for optimizer in self._optimizers:
            for parameter, entry in getattr(optimizer, "state", {}).items():
                if path := parameters.get(id(parameter), (None, None))[1]:
                    note = Note(OPTIMIZER_STATE, path)
                    yield from ((it, note) for it in _tensors_in(entry))
        yield from _gradients(parameters)
        for module, path in modules:
            for buffer in module._buffers.values():
                if buffer is not None:
                    yield buffer, Note(PARAMETERS, path)
        yield from ((it, Note(PARAMETERS, path)) for it, path in parameters.values())

    def _note(self, arena: Any, roles: _Roles) -> None:
        id_at: Callable[[int], int] = arena._id_at
        notes = {id_at(address_of(tensor)): note for tensor, note in roles}
        notes.pop(0, None)
        self._notes |= notes
        for recording in arena.recordings:
            recording.tracked = True
            for block, note in notes.items():
                recording.notes[block] = note._replace(node=recording.notes.get(block, note).node)
        if len(self._notes) > self._prune_at:
            listed = state.list_blocks(arena), state.list_peak(arena)
            kept = {block for blocks in listed for block in blocks["id"].tolist()}
            self._notes = {block: note for block, note in self._notes.items() if block in kept}
            self._prune_at = max(_FEWEST_TO_PRUNE, 2 * len(kept))

    def survey(self, arena: Any) -> Tracked:
        """All that a report needs, as of now."""
        state.watch_peak(arena)  # it raises if the peak has been lost
        # Hooks are not told which node calls them, and optimizers may step outside the `with`.
        kinds = torch.Tensor, torch.optim.Optimizer
        found = [it for it in gc.get_objects() if issubclass(type(it), kinds)]
        self._optimizers.update(it for it in found if not torch.is_tensor(it))
        roles = [it for model in self._prefixes for it in self._roles(self._modules_of(model))]
        self._note(arena, roles)
        outside = {
            address: Share(_storage_bytes(tensor), 1, module=it.module, role=it.role, outside=True)
            for tensor, it in roles
            if (address := address_of(tensor)) and not arena._id_at(address)
        }
        nodes: dict[tuple[int, int], list[str]] = {}
        for pin, node in saved.standing(arena, filter(torch.is_tensor, found)):
            nodes.setdefault((pin._block_id, pin._label_number), []).append(node)
            _note_node(arena, pin, node)
        return Tracked(self._notes, nodes, list(outside.values()))


def _check_model(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"track: the model is a torch.nn.Module, not a {type(model).__name__}; "
            "put several in an nn.ModuleDict"
        )
    first = next(model.parameters(), None)
    if first is not None and not (first.is_cpu or first.is_meta):
        raise ValueError(f"track: the model is on {first.device}, and only CPU tensors are seen")


def _parameters(modules: list[tuple[Any, str]]) -> dict[int, tuple[Any, str]]:
    """By id. A tied parameter belongs to the first module that has it."""
    return {
        id(it): (it, path)
        for module, path in reversed(modules)
        for it in module._parameters.values()
        if it is not None
    }


def _gradients(parameters: dict[int, tuple[Any, str]]) -> _Roles:
    for parameter, path in parameters.values():
        if parameter.is_leaf and (grad := parameter.grad) is not None:
            yield grad, Note(GRADIENTS, path)


def _tensors_in(entry: Any) -> list[Any]:
    values = entry.values() if isinstance(entry, dict) else [entry]
    if all(map(torch.is_tensor, values)):
        return [*values]
    return [*filter(torch.is_tensor, tree_leaves(entry))]


def _storage_bytes(tensor: Any) -> int:
    return tensor.untyped_storage().nbytes()


def _note_node(arena: Any, pin: Pin, node: str) -> None:
    for recording in arena.recordings:
        recording.tracked = True
        note = recording.notes.get(pin._block_id, Note())
        recording.notes[pin._block_id] = note._replace(node=note.node or node)
