"""What nodes keep for backward, and the pins that keep it alive."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, Protocol

import numpy as np

from arena import Arena, Block
from arena.devices import device_of
from graph.core.journal import Journal
from graph.engines.base import Engine
from graph.engines.tensor import Tensor


def block_behind(arena: Arena, item: Any) -> Block | None:
    """The block of a tensor, or of anything else that a node may save."""
    return arena.block_of(item.buffer if isinstance(item, Tensor) else item)


class SavedSet:
    """What one saver keeps. Dropping it unpins, since each pin is a token that unpins as it goes.

    The C replay makes these too, so the class has defaults in place of an `__init__`.
    """

    label = ""
    saved: tuple[Any, ...] = ()
    inputs: dict[int, Any] | None = None
    pins: list[Any] | None = None
    replayed: tuple[Any, ...] = ()
    """The replay's own saves: a pin and then its block, for each."""
    frames: list[tuple[Any, Block]] | None = None
    """For each iteration of a loop, a pin and the block that holds its saves."""
    inner: list[SavedTensors] | None = None
    """For each iteration, what the custom nodes in it saved."""

    def items(self) -> list[Any]:
        items = [*self.saved, *(self.inputs or {}).values(), *self.replayed[1::2]]
        items += [block for _, block in self.frames or ()]
        sets = [kept for saved in self.inner or () for kept in saved.sets.values()]
        return items + [item for kept in sets for item in kept.items()]

    def copy(self, arena: Arena) -> SavedSet:
        """A backward may use it up and leave this one whole. The two share their pins, but not the
        frames of a loop, which its backward writes over."""
        copied = SavedSet()
        vars(copied).update(vars(self))
        if self.frames is not None:
            copied.frames = []
            for _, block in self.frames:
                twin = arena.lease(block.nbytes, self.label)
                device_of(arena).copy(twin.ptr, block.ptr, block.nbytes)
                copied.frames.append((arena.hold(twin, self.label), twin))
            copied.inner = [saved.copy() for saved in self.inner or ()]
        return copied


class SaveRecorder(Protocol):
    """Hears of saves while a pass is traced, when there are no blocks to pin yet."""

    def save(self, saver: Saver, items: tuple[Any, ...], position: int | None) -> None: ...

    def release(self, saver: Saver) -> None: ...


class SavedTensors:
    """All that a graph keeps between a forward and its backward.

    The sets stand in one dict so that one call, which no exception or Ctrl-C can split, unpins
    them all.
    """

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.sets: dict[object, SavedSet] = {}
        self.blocks: dict[object, list[Block]] = {}
        """By saver, the blocks from `Saver.empty`."""
        self.frame: list[Any] = []
        """The registers of the replay that is running, or that waits for its backward."""
        self.recorder: SaveRecorder | None = None
        self.journals: dict[Any, Journal] = {}
        """By node. They outlast a pass, since replays write to them."""
        self.stop_nodes: Callable[[], bool] | None = None
        """While nodes may be running on other threads: stops them, and says whether all have."""

    def roll_back(self) -> None:
        """Undoes the writes in place of a pass that failed, the last one first."""
        for key in sorted(self.journals, reverse=True):
            self.journals[key].roll_back()

    def release(self) -> None:
        if (stop_nodes := self.stop_nodes) is not None:
            if stop_nodes():
                self.stop_nodes = None
            else:
                self.blocks.clear()  # one is still writing, so each block goes with its last array
        self.sets.clear()
        self.frame.clear()
        self.recorder = None
        while self.blocks:
            self.free(self.blocks.popitem()[1])

    def take_from(self, other: SavedTensors) -> None:
        self.sets.update(other.sets)
        self.blocks.update(other.blocks)
        other.sets.clear()
        other.blocks.clear()

    def copy(self) -> SavedTensors:
        """The same saves, for a backward that is not the last. It frees none of their blocks."""
        copied = SavedTensors(self.arena)
        copied.sets = {key: kept.copy(self.arena) for key, kept in self.sets.items()}
        copied.frame = list(self.frame)
        return copied

    def free(self, blocks: list[Block]) -> None:
        for block in blocks:
            if block.alive:
                self.arena.free(block)


class Saver:
    """One node's way to keep arrays alive until its backward has run."""

    __slots__ = ("_key", "_saved", "enabled", "label")

    def __init__(self, saved: SavedTensors, label: str, key: int | None = None) -> None:
        """Savers with the same `key` share one set."""
        self._saved, self.label = saved, label
        self._key = object() if key is None else key
        self.enabled = True
        """False while no backward will read the saves, which are then dropped."""

    def save(self, *items: Any) -> None:
        """Pins the items that are in the arena, and holds them all."""
        if self.enabled:
            self._pin(items).saved += items

    def save_input(self, position: int, item: Any) -> None:
        """Like `save`, for what the graph keeps on the node's behalf: it is not in `saved`."""
        if self.enabled:
            self._pin((item,), position).inputs[position] = item

    @property
    def key(self) -> object:
        return self._key

    @property
    def saved(self) -> tuple[Any, ...]:
        return self._saved.sets.get(self._key, _EMPTY).saved

    @property
    def inputs(self) -> dict[int, Any]:
        return self._saved.sets.get(self._key, _EMPTY).inputs or {}

    def iterations(self) -> SavedSet:
        """Its set, with lists of `frames` and `inner` for a loop to add to and take from."""
        sets, key = self._saved.sets, self._key
        if key not in sets:
            sets.setdefault(key, SavedSet()).label = self.label
        if sets[key].frames is None:
            sets[key].inner, sets[key].frames = [], []
        return sets[key]

    def frames(self) -> list[tuple[Any, Block]]:
        return self.iterations().frames  # type: ignore[return-value]

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """An unpinned step block that lives until `release`."""
        arena = self._saved.arena
        block = arena.lease(prod(shape) * dtype.itemsize, self.label)
        self._saved.blocks.setdefault(self._key, []).append(block)
        return arena.view(block, shape, dtype)

    def journal(self, engine: Engine, state: Tensor) -> Journal:
        journals = self._saved.journals
        if self._key not in journals:
            journals[self._key] = Journal(engine, state)
        journals[self._key].state = state  # it may have been to another device and back
        return journals[self._key]

    def disown(self, chosen: set[Block]) -> list[Block]:
        """Those of `chosen` that came from `empty`, which `release` will then not free."""
        blocks = self._saved.blocks.get(self._key, [])
        taken = [block for block in blocks if block in chosen]
        blocks[:] = [block for block in blocks if block not in chosen]
        return taken

    def unpin(self) -> None:
        """Drops the saves, and leaves the blocks from `empty`."""
        self._saved.sets.pop(self._key, None)

    def release(self) -> None:
        saved = self._saved
        if saved.recorder is not None and self._key in saved.sets:
            saved.recorder.release(self)
        saved.sets.pop(self._key, None)
        if self._key in saved.blocks:
            saved.free(saved.blocks.pop(self._key))

    def _pin(self, items: tuple[Any, ...], position: int | None = None) -> Any:
        # No local names a set while anything can raise: a traceback would keep its pins alive.
        sets: dict[object, Any] = self._saved.sets
        key, label, hold = self._key, self.label, self._saved.arena.hold
        if key not in sets:
            sets.setdefault(key, SavedSet()).label = label
        if sets[key].pins is None:
            sets[key].inputs, sets[key].pins = {}, []
        if self._saved.recorder is not None:
            self._saved.recorder.save(self, items, position)
            return sets[key]
        for item in items:
            if not isinstance(item, Tensor):
                if item is not None:
                    sets[key].pins += (hold(item, label),)
            elif type(item.buffer) is Block:
                sets[key].pins += (hold(item.buffer, label),)
        return sets[key]


_EMPTY = SavedSet()
