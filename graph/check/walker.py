"""A walker that looks at what each built-in op makes and saves, and at the results of a pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from graph.check.contents import (
    MAY_BE_POISON,
    NaNs,
    checksums,
    compare_checksums,
    find_nans,
    saves_by_name,
)
from graph.check.custom import CheckedOp
from graph.check.infinities import Origin, Source, find_infinities, origin_of
from graph.core.context import Context
from graph.core.gradients import GradientSums, SparseGradient, densify
from graph.core.walker import Walker
from graph.engines.base import Engine
from graph.engines.errors import GraphError, blame
from graph.engines.tensor import Owned, Tensor


class CheckedWalker(Walker):
    """It looks at data only through `Engine.call`, so a compiled step or a loop records its checks.
    They all come before the commit."""

    _checks = True
    _checks_results = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._values: dict[int, Origin | None] = {}
        """By slot, where the infinities of a value came from."""
        self._gradients: dict[int, Origin] = {}
        """The same for its gradient."""
        self._checksums: dict[int, dict[str, int]] = {}
        """By node, the checksums of its saves."""

    def _inspect(self, check: Callable[..., None], items: Sequence[Any], label: str = "") -> None:
        def run(engine: Engine, *items: Any) -> list[Tensor]:
            check(engine, *items)
            return []

        self.own.engine.call(run, items, list, label)

    def _run(self, slots: dict[int, Any], depth: int, index: int) -> None:
        super()._run(slots, depth, index)
        node, ctx = self.schedule.nodes[index], self.contexts[index]
        deferred = [] if depth else self.shared.deferred.get(index, [])
        writes = [t for it in deferred for t in it.ins if t not in it.outs]
        try:
            items = [*[slots[slot] for slot in node.inputs + node.outputs], *writes]
            self._inspect(partial(self._check_node, index), items, node.label)
        except GraphError as error:
            blame(error, node.label)
            raise
        if ctx.saver.enabled and (saves := self._changeable_saves(ctx)):
            self._inspect(
                partial(self._note_checksums, index, [*saves]), [*saves.values()], node.label
            )

    def _inspect_results(self, slots: dict[int, Any]) -> None:
        if not self._checks_results:
            return
        schedule = self.schedule
        names = [f"output {position}" for position in range(len(schedule.outputs))]
        names += [f"the update of {parameter.name!r}" for parameter in schedule.updates]
        for position, (name, slot) in enumerate(zip(names, schedule.results)):
            item = slots[slot]
            is_loss = position == 0 < len(schedule.outputs) and getattr(item, "size", 1) == 1
            check = partial(self._check_result, "the loss" if is_loss else name, slot, is_loss)
            self._inspect(check, [item])

    def backward(self, seed: Tensor, wanted: Sequence[int]) -> list[Tensor | None]:
        self._inspect(self._check_seed, [seed])
        grads = super().backward(seed, wanted)
        for slot, grad in zip(wanted, grads):
            self._inspect(partial(self._check_total, slot), [grad])
        return grads

    def _backward_node(self, sums: GradientSums, index: int) -> None:
        node, ctx = self.schedule.nodes[index], self.contexts[index]
        try:
            if saves := self._changeable_saves(ctx):
                check = partial(self._verify_checksums, index, [*saves])
                self._inspect(check, [*saves.values()], node.label)
        except GraphError as error:
            blame(error, f"the backward of {node.label}")
            raise
        del saves
        super()._backward_node(_CheckedSums(sums, partial(self._inspect_gradient, index)), index)

    def _inspect_gradient(self, index: int, slot: int, grad: Tensor) -> None:
        label = self.schedule.nodes[index].label
        self._inspect(partial(self._check_gradient, index, slot), [grad], label)

    def _changeable_saves(self, ctx: Context) -> dict[str, Any]:
        """The saves of a built-in op that could be changed. In a plan, only lasting state can, and
        a look at any other would keep it from being recomputed."""
        if isinstance(ctx.op, CheckedOp):
            return {}
        saves, planned = saves_by_name(ctx.saver), ctx.engine.name == "tracer"
        return {
            name: t
            for name, t in saves.items()
            if isinstance(t, Tensor) and (not planned or type(t.buffer) is Owned)
        }

    def _name(self, slot: int) -> str:
        schedule = self.schedule
        if slot in schedule.inputs:
            return f"input {schedule.inputs[slot].name!r}"
        if slot in schedule.parameters:
            return f"parameter {schedule.parameters[slot].name!r}"
        producer = schedule.producers[slot]
        return "a constant" if producer is None else schedule.nodes[producer].label

    # These run when the data is there.

    def _check_node(self, index: int, engine: Engine, *items: Any) -> None:
        """`items` are its operands, its outputs, and what it will write to lasting state."""
        node, origins = self.schedule.nodes[index], self._values
        sources = [Source(self._name(s), x, origins.get(s)) for s, x in zip(node.inputs, items)]
        for position, result in enumerate(items[len(sources) :]):
            lasting = position >= len(node.outputs)
            what = "what it would write to lasting state" if lasting else "its output"
            if nans := find_nans(engine, result):
                tainted = [it.name for it in sources if find_nans(engine, it.item)]
                cause = f"It came in with {tainted[0]}." if tainted else _first_nan_cause(nans)
                raise GraphError(f"{what} holds {nans}. {cause}")
            origin = origin_of(engine, node.label, what, result, sources)
            if not lasting:
                origins[node.outputs[position]] = origin
            elif origin and origin.overflow:
                own = origin.label == node.label
                raise GraphError(origin.finding) if own else origin.error("lasting state")

    def _check_result(self, name: str, slot: int, is_loss: bool, engine: Engine, x: Any) -> None:
        if nans := find_nans(engine, x):  # no node has read it
            raise GraphError(f"{name} holds {nans}. It came in with {self._name(slot)}.")
        origin = self._values.get(slot)
        if origin and (is_loss or origin.overflow):
            raise origin.error(name)
        if is_loss and (found := find_infinities(engine, x)):
            raise GraphError(f"{name} holds {found}. It came in with {self._name(slot)}.")

    def _check_seed(self, engine: Engine, seed: Tensor) -> None:
        self._gradients.clear()
        if found := find_nans(engine, seed) or find_infinities(engine, seed):
            raise GraphError(f"the gradient given to backward holds {found}")

    def _check_gradient(self, index: int, slot: int, engine: Engine, grad: Tensor) -> None:
        node, origins = self.schedule.nodes[index], self._gradients
        what = f"the gradient for {self._name(slot)}"
        earlier = next((origins[it] for it in node.outputs if it in origins), None)
        if nans := find_nans(engine, grad):
            cause = f" In {earlier.label}, {earlier.finding}" if earlier else ""
            raise GraphError(f"{what} holds {nans}. {_first_nan_cause(nans)}{cause}")
        if self._checks_results and (found := find_infinities(engine, grad)):
            own = Origin(f"the backward of {node.label}", f"{what} holds {found}.", True)
            origins[slot] = earlier or own

    def _check_total(self, slot: int, engine: Engine, grad: Tensor | None) -> None:
        if found := find_nans(engine, grad) or find_infinities(engine, grad):
            what = f"the gradient of {self._name(slot)}"
            if origin := self._gradients.get(slot):
                raise origin.error(what)
            raise GraphError(f"{what} holds {found}: its parts are finite, and their sum overflows")

    def _note_checksums(self, index: int, names: list[str], engine: Engine, *saves: Tensor) -> None:
        self._checksums[index] = checksums(engine, dict(zip(names, saves)))

    def _verify_checksums(
        self, index: int, names: list[str], engine: Engine, *saves: Tensor
    ) -> None:
        compare_checksums(self._checksums[index], checksums(engine, dict(zip(names, saves))))


class _CheckedSums(GradientSums):
    """The same sums, with a look at each gradient on its way in."""

    def __init__(self, sums: GradientSums, look: Callable[[int, Tensor], None]) -> None:
        vars(self).update(vars(sums))
        self._inspect = look

    def add(self, ctx: Context, slot: int, grad: Tensor | SparseGradient) -> None:
        self._inspect(slot, grad if isinstance(grad, Tensor) else densify(ctx, [grad]))
        super().add(ctx, slot, grad)


def _first_nan_cause(nans: NaNs) -> str:
    if nans.poison is None:
        return f"This is the first node to give one. {MAY_BE_POISON}"
    if nans.poison:
        return "The op read dead or uninitialised bytes."
    return (
        "It is an ordinary NaN, with none of poison's bits, and this is the first node to give one."
    )
