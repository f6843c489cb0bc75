"""What `Graph.report` returns: the bytes that each node has saved for backward."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from arena import Arena, format_size
from arena.diagnostics import sites
from arena.diagnostics.tables import MAX_ROWS, Column, Tabular, counted
from graph.core.saver import SavedTensors, block_behind

sites.hide(Path(__file__).parent)  # a trace names the line that called the graph


@dataclass
class Saves:
    """What one node, or one checkpoint, keeps."""

    node: str
    nbytes: int = 0
    """In the arena. A block that several nodes save counts for the first of them."""
    blocks: int = 0
    shared_bytes: int = 0
    """In blocks that count for an earlier node."""
    outside_bytes: int = 0
    """In NumPy arrays that a custom node made outside the arena."""


@dataclass(frozen=True, repr=False)
class GraphReport(Tabular):
    """What the nodes keep between a forward and its backward. Parameters do not count."""

    nodes: list[Saves]
    """Largest first."""

    @property
    def saved_bytes(self) -> int:
        """The arena's bytes that the graph pins."""
        return sum(saves.nbytes for saves in self.nodes)

    @property
    def by_name(self) -> dict[str, int]:
        """Bytes summed over nodes of one name, such as all that are "gelu"."""
        totals: dict[str, int] = {}
        for saves in self.nodes:
            name = saves.node.rpartition("#")[0] or saves.node
            totals[name] = totals.get(name, 0) + saves.nbytes
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def to_dict(self) -> dict[str, Any]:
        nodes = [asdict(saves) for saves in self.nodes]
        return {"saved_bytes": self.saved_bytes, "by_name": self.by_name, "nodes": nodes}

    def _layout(self) -> tuple[list[str], list[Column], list[str]]:
        if not self.nodes:
            return ["Nothing is saved. Saves stand from a forward until its backward."], [], []
        shown, rest = self.nodes[:MAX_ROWS], self.nodes[MAX_ROWS:]
        columns = [
            Column("bytes", [format_size(saves.nbytes) for saves in shown], True),
            Column("blocks", [str(saves.blocks) for saves in shown], True),
            Column("node", [saves.node for saves in shown]),
            Column("shared", [_size_or_blank(saves.shared_bytes) for saves in shown], True),
            Column("outside", [_size_or_blank(saves.outside_bytes) for saves in shown], True),
        ]
        rest_bytes = format_size(sum(saves.nbytes for saves in rest))
        below = [f"and {rest_bytes} in {counted(len(rest), 'more node')}."] if rest else []
        names = [f"{name} {format_size(nbytes)}" for name, nbytes in self.by_name.items()]
        below.append(f"By name: {', '.join(names[:4])}{', ...' if names[4:] else '.'}")
        total = f"{format_size(self.saved_bytes)} saved by {counted(len(self.nodes), 'node')}."
        return [total], columns, below


def report_saves(saved: SavedTensors) -> GraphReport:
    nodes, seen = [], set()
    for kept in list(saved.sets.values()):
        saves = Saves(str(kept.label))
        for key, nbytes in _memory(saved.arena, kept.items()).items():
            if key in seen:
                saves.shared_bytes += nbytes
            elif isinstance(key, int):
                saves.outside_bytes += nbytes
            else:
                saves.nbytes += nbytes
                saves.blocks += 1
            seen.add(key)
        if saves != Saves(kept.label):
            nodes.append(saves)
    return GraphReport(sorted(nodes, key=lambda saves: -saves.nbytes - saves.outside_bytes))


def _memory(arena: Arena, items: list[Any]) -> dict[Any, int]:
    """Bytes by Block, or by the id of an array that owns memory elsewhere."""
    found: dict[Any, int] = {}
    for item in items:
        if (block := block_behind(arena, item)) is not None:
            found[block] = block.nbytes
        elif isinstance(item, np.ndarray):
            while isinstance(item.base, np.ndarray):
                item = item.base
            found[id(item)] = item.nbytes
    return found


def _size_or_blank(nbytes: int) -> str:
    return format_size(nbytes) if nbytes else ""
