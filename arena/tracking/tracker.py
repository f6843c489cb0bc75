"""Learns, as a PyTorch loop runs, what each block is to its model."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks

from arena import state
from arena._ffi import lib
from arena._shim import Hooks, Pin
from arena.diagnostics.holders import Tracked
from arena.diagnostics.sites import Note
from arena.diagnostics.usage import Share
from arena.tracking import saved
from arena.tracking.roles import Paths, Roles
from arena.tracking.saved import address_of

_FEWEST_TO_PRUNE = 4096
_after_backward = torch.autograd.Variable._execution_engine.queue_callback


class Tracker:
    """One for each arena. It keeps no model, optimizer, tensor or arena alive.

    A gradient starts as a temporary of backward, so roles are noted afterwards. A note goes by the
    block's id, and so also holds for the time before it was made.
    """

    def __init__(self) -> None:
        self._models: weakref.WeakKeyDictionary[Any, Paths] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._notes: dict[int, Note] = {}
        self._prune_at = _FEWEST_TO_PRUNE
        self._noted_peak = -1
        self._depth, self._traced_before = 0, False
        self._backward = -1

    @contextmanager
    def track(self, arena: Any, model: Any) -> Iterator[Any]:
        paths = self._paths_of(model)
        hooks = saved.hooks_for(arena, self._on_unpack)
        with arena.use("torch"), saved.installed(hooks):
            state.watch_peak(arena)
            paths.modules(model)
            self._depth += 1
            try:
                if self._depth == 1:
                    self._start(hooks)
                arena._module_paths.update(paths.by_id)
                yield arena
            finally:
                self._depth -= 1
                if self._depth == 0:
                    self._stop(arena)
                self._note_if_needed(hooks)

    def _start(self, hooks: Hooks) -> None:
        arena = hooks.heap
        self._traced_before, arena.trace = arena.trace, True
        arena._module_call = torch.nn.Module._wrapped_call_impl.__code__
        # register_optimizer_step_post_hook gives a new key at each call, and torch.compile would
        # then compile the optimizer again at each step.
        _global_optimizer_post_hooks[id(self)] = partial(self._on_step, hooks)

    def _stop(self, arena: Any) -> None:
        _global_optimizer_post_hooks.pop(id(self), None)
        arena._module_call = arena._backward_module = None
        arena._module_paths.clear()
        arena.trace = self._traced_before

    def _paths_of(self, model: Any) -> Paths:
        """A model is named by its class. The paths of every model but the first start with that."""
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"track: the model is a torch.nn.Module, not a {type(model).__name__}; "
                "put several in an nn.ModuleDict"
            )
        if model not in self._models:
            for it in model.parameters():
                if not (it.is_cpu or it.is_meta):
                    raise ValueError(f"track: the model is on {it.device}; it sees only the CPU")
            name, taken = type(model).__name__, {it.prefix for it in self._models.values()}
            names = ("", name, *(f"{name}#{n}" for n in range(2, len(taken) + 2)))
            self._models[model] = Paths(next(it for it in names if it not in taken))
            self._noted_peak = -1
        return self._models[model]

    # ---- PyTorch calls these ----

    def _on_step(self, hooks: Hooks, optimizer: Any, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._optimizers.add(optimizer)
            self._note_if_needed(hooks)

    def _on_unpack(self, hooks: Hooks, pin: Pin | None) -> bool:
        """Returns True if the hooks need not call it again during this backward."""
        node = torch._C._current_autograd_node()
        if node is None:  # the user is reading a node's attribute
            hooks.heap._backward_module = None
            return False
        if (backward := torch._C._current_graph_task_id()) != self._backward:
            self._backward = backward
            _after_backward(partial(self._on_backward_end, hooks))
        if pin is not None:
            _note_node(hooks.heap, pin, node.name())
        return not hooks.heap.recordings

    def _on_backward_end(self, hooks: Hooks) -> None:
        hooks.reports_unpacks, hooks.heap._backward_module = True, None
        # These gradients may be part of the next peak, yet be freed before that peak is noted.
        for model, paths in self._models.items():
            self._note(hooks, paths.gradients(model))
        self._note_if_needed(hooks)

    # ---- Notes ----

    def _roles(self) -> Roles:
        models = reversed([*self._models.items()])  # a module of two models belongs to the first
        return [it for model, paths in models for it in paths.roles(model, self._optimizers)]

    def _note_if_needed(self, hooks: Hooks) -> None:
        """Notes every role after a new peak, or while recording. Those blocks may be dead by the
        time of a report, which can find the roles only of live ones."""
        peak = lib.pa_peak_bytes(hooks.heap._core)
        if peak != self._noted_peak or hooks.heap.recordings:
            self._noted_peak = peak
            self._note(hooks, self._roles())

    def _note(self, hooks: Hooks, roles: Roles) -> None:
        arena, notes = hooks.heap, {hooks.block_id(tensor): note for tensor, note in roles}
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

    def snapshot(self, arena: Any) -> Tracked:
        """All that a report needs, as of now."""
        state.watch_peak(arena)  # it raises if the peak has been lost
        # A hook is not told which node calls it, and an optimizer may step outside the `with`.
        kinds = torch.Tensor, torch.optim.Optimizer
        found = [it for it in gc.get_objects() if issubclass(type(it), kinds)]
        self._optimizers.update(it for it in found if not torch.is_tensor(it))
        hooks = saved.hooks_for(arena, self._on_unpack)
        self._note(hooks, roles := self._roles())
        outside = {
            address: _outside(tensor, note)
            for tensor, note in roles
            if (address := address_of(tensor)) and not hooks.block_id(tensor)
        }
        nodes: dict[tuple[int, int], list[str]] = {}
        for save, node in saved.live_saves(filter(torch.is_tensor, found)):
            if (pin := save.pin) and hooks.block_id(save.tensor):  # or it is another arena's
                nodes.setdefault((pin._block_id, pin._label_number), []).append(node)
                _note_node(arena, pin, node)
        return Tracked(self._notes, nodes, list(outside.values()))


def _outside(tensor: Any, note: Note) -> Share:
    nbytes = tensor.untyped_storage().nbytes()
    return Share(nbytes, 1, module=note.module, role=note.role, outside=True)


def _note_node(arena: Any, pin: Pin, node: str) -> None:
    for recording in arena.recordings:
        note = recording.notes.get(pin._block_id, Note())
        recording.notes[pin._block_id] = note._replace(node=note.node or node)
