"""Checks a custom node where it runs, so in a compiled step too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from arena import POISON, Arena, Block
from arena.diagnostics.holders import kind_of
from arena.state import list_blocks
from graph.check.contents import MAY_BE_POISON, find_nans, note_checksums, verify_checksums
from graph.check.kept import Kept, kept_blocks, origin
from graph.core.custom import CustomOp
from graph.core.node import Node
from graph.core.saver import Saver, block_behind
from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT32, bfloat16
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor

_POISON = np.array([POISON], np.uint32)  # its two halves are alike
_QUOTED = 3


class CheckedOp(CustomOp):
    def __init__(self, node: Node, outputs: int = 1) -> None:
        super().__init__(node, outputs)
        # The node's own blocks that it both saved and kept. If they were freed on time, others
        # would reuse their bytes, and a read of them in the next forward would not meet poison.
        self._quarantined: list[Block] = []

    def _forward(
        self, saver: Saver, saves: bool, first_run: bool, engine: Engine, *operands: Any
    ) -> list[Tensor]:
        arena, newest = engine.arena, engine.arena.stats().allocs
        expired = self._poison_quarantined(engine)
        kept = kept_blocks(self.node, arena)
        dead = [it for it in kept if it.block in expired or not it.block.alive]
        # Saves are taken even when no backward will follow, to learn what the node would save.
        outputs = super()._forward(saver, True, False, engine, *operands)
        for block in expired:
            arena.free(block)
        kept = kept_blocks(self.node, arena)
        self._check_kept(arena, kept, saver, operands, newest)
        for position, output in enumerate(outputs):
            what = "its output" if self.outputs == 1 else f"its output {position}"
            _check_nans(engine, what, output, _by_name(operands), dead)
        self._quarantined = saver.disown({it.block for it in kept})
        saver.enabled = saves
        if first_run:
            saver.release()
        elif saves:
            note_checksums(engine, saver)
        else:
            saver.unpin()
        return outputs

    def _backward(
        self, saver: Saver, wanted: dict[int, Spec], engine: Engine, *given: Any
    ) -> list[Tensor]:
        verify_checksums(engine, saver)
        dead = [it for it in kept_blocks(self.node, engine.arena) if not it.block.alive]
        if users := [it for it in dead if it.block.owner is None]:
            raise GraphError(_explain_dead(engine.arena, users))
        grads = super()._backward(saver, wanted, engine, *given)
        inputs = _by_name(given[self.outputs :])
        for position, grad in enumerate(given[: self.outputs]):
            which = f" for output {position}" * (self.outputs > 1)
            inputs[f"the gradient given to it{which}"] = grad
        for position, result in zip(wanted, grads):
            _check_nans(engine, f"the gradient for input {position}", result, inputs, dead)
        return grads

    def _poison_quarantined(self, engine: Engine) -> list[Block]:
        """A pinned one still waits for a backward, in another graph that shares the node."""
        expired = [block for block in self._quarantined if block.alive and not block.pins]
        for block in expired:
            dtype = bfloat16() if block.nbytes % 4 else FLOAT32
            whole = Tensor(block, 0, (block.nbytes // dtype.itemsize,), (1,), dtype)
            engine.memory.write(whole, _POISON.view(dtype)[:1])
        return expired

    def _check_kept(
        self, arena: Arena, kept: list[Kept], saver: Saver, operands: Sequence[Any], newest: int
    ) -> None:
        saved = {block_behind(arena, item) for item in saver.saved}
        inputs = {block_behind(arena, item) for item in operands}

        def at_risk(block: Block) -> bool:
            if block in saved:
                return False
            if block in inputs:
                return not self.node.needs_inputs
            # An older block of some node's was checked when that node ran.
            return not block.pins and (block.id > newest or block.owner is None)

        if suspects := [it for it in kept if at_risk(it.block)]:
            blocks = list_blocks(arena)
            pairs = zip(blocks["id"].tolist(), blocks["flags"].tolist())
            lasting = {number for number, flags in pairs if kind_of(flags) != "step"}
            if unsafe := [it for it in suspects if it.block.id not in lasting]:
                raise GraphError(_explain_kept(arena, unsafe))


def _by_name(operands: Sequence[Any]) -> dict[str, Any]:
    return {f"input {position}": item for position, item in enumerate(operands)}


def _check_nans(
    engine: Engine, what: str, result: Tensor, inputs: dict[str, Any], dead: list[Kept]
) -> None:
    if not (nans := find_nans(engine, result)):
        return
    if tainted := [name for name, item in inputs.items() if find_nans(engine, item)]:
        cause = f"It came in with {tainted[0]}."
    elif nans.poison is None:
        cause = f"No input holds one. {MAY_BE_POISON}"
        cause += f" {_explain_dead(engine.arena, dead)}" if dead else ""
    elif not nans.poison:
        cause = "It is an ordinary NaN, with none of poison's bits, and no input holds one."
    elif dead:
        cause = _explain_dead(engine.arena, dead)
    else:
        cause = (
            "It read uninitialised bytes, or a dead block that it does not keep: "
            "write all of an array from `empty` before reading it."
        )
    raise GraphError(f"{what} holds {nans}. {cause}")


def _explain_dead(arena: Arena, dead: list[Kept]) -> str:
    def killer(block: Block) -> str:
        if not block.freed:
            return "a reset killed it"
        if block.owner is not None:
            return "the graph freed it at the end of its step"
        return "a call to free killed it"

    causes = [
        f"{path} is a dead block ({origin(block, arena)}): {killer(block)}."
        for path, block in dead[:_QUOTED]
    ]
    return f"{' '.join(causes)} To use an array in a later step, keep a copy of it."


def _explain_kept(arena: Arena, unsafe: list[Kept]) -> str:
    (path, block), others = unsafe[0], ", ".join(it.path for it in unsafe[1 : 1 + _QUOTED])
    also = f" It also keeps {others}." if others else ""
    if not block.alive:
        return _explain_dead(arena, unsafe[:1]) + also
    return (
        f"{path} keeps a step block ({origin(block, arena)}) that forward did not save, so a "
        "reset would kill it before backward. Pass it to self.save_for_backward(...) and read it "
        f"from self.saved, or keep a copy.{also}"
    )
