"""What nodes keep for backward, and the pins that keep it alive."""

from __future__ import annotations

import itertools
from math import prod
from typing import Any

import numpy as np

from arena import Arena, Block
from graph.engines.tensor import Tensor

_keys = itertools.count()


def block_behind(arena: Arena, item: Any) -> Block | None:
    """The block of a tensor, or of anything else that a node may save."""
    return arena.block_of(item.buffer if isinstance(item, Tensor) else item)


class Held:
    """One saver's set. Dropping it unpins, since each pin is a token that holds its own handle."""

    __slots__ = ("inputs", "label", "pins", "saved")

    def __init__(self, label: str) -> None:
        self.label = label
        self.pins: list[Any] = []
        self.saved: tuple[Any, ...] = ()
        self.inputs: dict[int, Any] = {}


class Ledger:
    """The sets of all of a graph's savers. They stand in one dict so that one call, which no
    exception or Ctrl-C can split, unpins them all."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.held: dict[int, Held] = {}
        self.blocks: dict[int, list[Block]] = {}

    def release(self) -> None:
        self.held.clear()
        while self.blocks:
            self.free(self.blocks.popitem()[1])

    def free(self, blocks: list[Block]) -> None:
        for block in blocks:
            if block.alive:
                self.arena.free(block)


class Saver:
    """One node's way to keep arrays alive until its backward has run."""

    __slots__ = ("_key", "_ledger", "enabled", "label")

    def __init__(self, ledger: Ledger, label: str) -> None:
        self._ledger, self.label = ledger, label
        self._key = next(_keys)
        self.enabled = True
        """False while no backward will read the saves, which are then dropped."""

    def save(self, *items: Any) -> None:
        """Pins the items that are in the arena, and holds them all."""
        if self.enabled:
            self._pin(items).saved += items

    def save_input(self, key: int, item: Any) -> None:
        """Like `save`, for what the graph keeps on the node's behalf: it is not in `saved`."""
        if self.enabled:
            self._pin((item,)).inputs[key] = item

    @property
    def saved(self) -> tuple[Any, ...]:
        held = self._ledger.held.get(self._key)
        return held.saved if held else ()

    @property
    def inputs(self) -> dict[int, Any]:
        held = self._ledger.held.get(self._key)
        return held.inputs if held else {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """An unpinned step block that lives until `release`."""
        arena = self._ledger.arena
        block = arena.lease(prod(shape) * dtype.itemsize, self.label)
        self._ledger.blocks.setdefault(self._key, []).append(block)
        return arena.view(block, shape, dtype)

    def disown(self, chosen: set[Block]) -> list[Block]:
        """Those of `chosen` that came from `empty`, which `release` will then not free."""
        blocks = self._ledger.blocks.get(self._key, [])
        taken = [block for block in blocks if block in chosen]
        blocks[:] = [block for block in blocks if block not in chosen]
        return taken

    def unpin(self) -> None:
        """Drops the saves, and leaves the blocks from `empty`."""
        self._ledger.held.pop(self._key, None)

    def release(self) -> None:
        ledger = self._ledger
        ledger.held.pop(self._key, None)
        if self._key in ledger.blocks:
            ledger.free(ledger.blocks.pop(self._key))

    def _pin(self, items: tuple[Any, ...]) -> Held:
        # No local names a set while anything can raise: a traceback would keep its pins alive.
        sets, key, hold = self._ledger.held, self._key, self._ledger.arena.hold
        if key not in sets:
            sets.setdefault(key, Held(self.label))
        for item in items:
            if item is not None:
                sets[key].pins.append(
                    hold(item.buffer if isinstance(item, Tensor) else item, self.label)
                )
        return sets[key]
