"""A list of optimizers that all run inside the replay."""

from __future__ import annotations

import weakref
from typing import Any

from graph.compile.update.optimizers import Updaters
from graph.compile.update.window import Progress
from graph.engines.base import Engine
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor
from graph.optim.base import Gradients
from graph.torch.step.optimizers.mirrors import Mirror


class MirrorList(Updaters):
    """Several mirrors as one optimizer, so that all their gradients are clipped together."""

    def __init__(self, mirrors: list[Mirror]) -> None:
        super().__init__(mirrors)
        self.compiled_steps = weakref.WeakKeyDictionary[Any, None]()
        self.unclaimed: list[Progress] = []

    def check_compilable(self) -> None:
        pass

    def updates(
        self, engine: Engine, storage: Engine, grads: Gradients, squares: Tensor | None
    ) -> list[Launch]:
        launches = []
        for it in self.members:
            if own := {p: grads[p] for p in it.params if p in grads}:
                launches += it.updates(engine, storage, own, squares)
        return launches

    def finish(self) -> None:
        for it in self.members:
            it.finish()

    def trainable_changed(self) -> None:
        for it in self.members:
            it.trainable_changed()
