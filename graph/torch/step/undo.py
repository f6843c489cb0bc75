"""Undoes what a step's calls did to the model in Python, if their update is skipped. The graph
restores the tensors that it writes itself."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from graph.compile.step.group import StepGroup
from graph.torch.tensors.arrays import overwrite
from graph.torch.trace.modules import Slot


class Undo:
    def __init__(self) -> None:
        self.is_open = False
        """Whether it has noted anything since the last update."""
        self._slots: dict[tuple[int, str], tuple[Slot, Any]] = {}
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._skipped = 0

    def note(self, group: StepGroup, slots: Iterable[Slot], tensors: Iterable[Any]) -> None:
        """Comes before a call that assigns these attributes, and writes these tensors."""
        if not self.is_open:
            self.is_open, self._skipped = True, group.skipped
        for slot in slots:
            self._slots.setdefault((id(slot.holder), slot.name), (slot, slot.get()))
        for t in tensors:
            if id(t) not in self._tensors:
                self._tensors[id(t)] = t, t.detach().clone()

    def settle(self, group: StepGroup) -> None:
        """Comes after each call or flush, also after one that raised."""
        if group.skipped > self._skipped:
            for slot, item in self._slots.values():
                slot.set(item)
            for t, before in self._tensors.values():
                overwrite(t, before)
        if not group.accumulated:
            self.is_open, self._slots, self._tensors = False, {}, {}
