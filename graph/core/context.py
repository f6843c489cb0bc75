"""The context that an op runs in: one node's access to the engine and to the running pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from graph.core.journal import Journal
from graph.core.saver import Saver
from graph.core.scope import Scope
from graph.core.widening import (
    is_narrow_tensor,
    narrow_saves,
    round_results,
    widen,
    widen_saves,
    widening_casts,
)
from graph.engines.arrays import check_shape
from graph.engines.base import Engine
from graph.engines.dtypes import BOOL, INT64
from graph.engines.launch import Launch
from graph.engines.program import Program, single
from graph.engines.tensor import Shape, Spec, Tensor


class Rules(Protocol):
    """What a context calls of its op. `Op` documents each of them."""

    name: str
    draws: bool

    def casts(self, operands: Sequence[Any]) -> dict[int, np.dtype]: ...

    def takes_narrow(self, ctx: Context, operands: Sequence[Any]) -> bool: ...

    def stored_type(self, operands: Sequence[Any]) -> np.dtype: ...

    def infer(self, *operands: Any) -> Spec | list[Spec] | None: ...

    def implementation(self, ctx: Context) -> Rules: ...

    def forward(self, ctx: Context, *operands: Any) -> Any: ...

    def backward(self, ctx: Context, grad: Any) -> Sequence[Any]: ...


def _save_nothing(*items: Any) -> None:
    pass


def copy_program(dtype: np.dtype) -> Program:
    """For a `map` that copies a tensor of this dtype to one of the same kind."""
    return single(None, INT64 if dtype == BOOL else dtype, (None,))


class Mode(NamedTuple):
    """The fields of a `Pass` that a node hands on to the nodes inside it."""

    training: bool
    evaluating: frozenset[Scope]
    lean: bool
    """Also true in a checkpoint."""
    checks: bool


class Pass:
    """What all nodes share during one forward and its backward."""

    def __init__(self) -> None:
        self.training = True
        self.evaluating = frozenset[Scope]()
        self.lean = False
        """Memory matters more than time, because a budget is tight."""
        self.checks = False
        """The builder has `check=True`."""
        self.key: Tensor | None = None
        self.deferred: dict[int, list[Launch]] = {}
        self.overwritten: set[Any] = set()
        """The buffers of the parameters that a commit may change before backward runs."""
        self.storage: Engine | None = None
        """The engine that holds lasting state."""


class Context:
    def __init__(
        self, op: Rules, engine: Engine, saver: Saver, shared: Pass, index: int = 0, stream: int = 0
    ) -> None:
        self.op, self.engine, self.saver, self._pass = op, engine, saver, shared
        self.label, self._index = saver.label, index
        self.launch = engine.launch
        self.save = saver.save
        """Pins tensors, and keeps anything else, for backward. Save only what `needs` asks for."""
        self.stream = stream
        """With `key`, sets this node's random numbers apart from every other's."""
        self.scope: Scope | None = None
        """The scope of the module that made the node."""
        self.needs: tuple[bool, ...] = ()
        """For each operand, whether backward owes it a gradient."""
        self.reached: tuple[bool, ...] = ()
        """For each output, whether a gradient may come to it. Read it only if something `needs`."""
        self.first_run = False
        """True in a checkpoint's first run, which is not the one that backward follows."""
        self.rerun = False
        """True when backward runs a checkpoint's nodes again."""
        self.specs: list[Spec] = []
        """What `infer` gave, for each output."""
        self.spec = Spec((), BOOL)
        """The first of them."""
        self.inputs: list[Any] = []
        """The operands' specs after the cast of `op.floats`. Numbers and None stand as they are."""
        self.given: list[Any] | None = None
        """Their (shape, dtype) before that cast."""
        self.memo: dict[Any, Any] = {}
        """For whatever the op works out from `inputs`. It is emptied when they change."""
        self._casts: dict[int, np.dtype] = {}
        self._types: list[Any] | None = None  # of the operands that `_casts` is for
        self._widens = False  # those operands are narrow, and the op does not take them so
        self._widened_saves: tuple[Any, ...] | None = None
        self._implementation, self._draws = op, op.draws

    def forward(self, operands: list[Any]) -> Any:
        given = [(t.shape, t.dtype) if isinstance(t, Tensor) else t for t in operands]
        changed = given != self.given
        if changed:
            self.given = None
            self.memo.clear()
            types = [t.dtype.char if isinstance(t, Tensor) else type(t) for t in operands]
            if types != self._types:
                has_narrow = any(map(is_narrow_tensor, operands))
                self._widens = has_narrow and not self.op.takes_narrow(self, operands)
                casts = (
                    widening_casts(self.op, operands) if self._widens else self.op.casts(operands)
                )
                self._casts, self._types = casts, types
        narrow = list(operands) if self._widens else None
        for position, dtype in self._casts.items():
            operand = operands[position]
            if isinstance(operand, Tensor):
                operands[position] = self.cast(operand, dtype)
            else:
                operands[position] = self.full((), dtype, operand)
        if self._pass.overwritten and True in self.needs:
            own = getattr(self.op, "mutable", ())  # it may update these, and saves copies itself
            operands = [t if i in own else self.snapshot(t) for i, t in enumerate(operands)]
        if changed:
            self.inputs = [t.spec if isinstance(t, Tensor) else t for t in operands]
            if (spec := self.op.infer(*operands)) is not None:
                self.specs = spec if isinstance(spec, list) else [spec]
                for shape, _ in self.specs:
                    check_shape(shape, "the result")
                self.spec = self.specs[0]
            self._implementation = self.op.implementation(self)
            self.given = given
        if narrow is not None:
            return self._forward_widened(narrow, operands)
        return self._implementation.forward(self, *operands)

    def _forward_widened(self, narrow: list[Any], operands: list[Any]) -> Any:
        saves: list[Any] = []
        save, self.save = self.save, lambda *items: saves.extend(items)
        try:
            result = self._implementation.forward(self, *operands)
        finally:
            self.save = save
        wide = result if isinstance(result, tuple) else (result,)
        results = round_results(self.cast, wide, self.op.stored_type(narrow))
        if saves and True in self.needs:
            save(*narrow_saves(saves, [*wide, *operands], [*results, *narrow], self.snapshot))
        return tuple(results) if isinstance(result, tuple) else results[0]

    def backward(self, grad: Any) -> Sequence[Any]:
        if not self._widens:
            return self._implementation.backward(self, grad)
        try:
            self._widened_saves = self.saver.saved and widen_saves(self.cast, self.saver.saved)
            return self._implementation.backward(self, widen(self.cast, grad))
        finally:
            self._widened_saves = None

    def restore(self, other: Context) -> None:
        """Goes on from the forward that `other`, a context of the same node, ran last."""
        self.needs, self.first_run = other.needs, other.first_run
        self.specs, self.spec = other.specs, other.spec
        self.inputs, self.given = other.inputs, other.given
        self.memo, self._casts, self._types = dict(other.memo), other._casts, other._types
        self._implementation, self._widens = other._implementation, other._widens

    def nested(self, op: Rules, needs: tuple[bool, ...]) -> Context:
        """A context for one op of this node's definition. It shares the node's name, mode and
        random numbers, and saves nothing."""
        ctx = Context(op, self.engine, self.saver, self._pass, self._index, self.stream)
        ctx.needs, ctx.save, ctx._draws = needs, _save_nothing, self._draws
        ctx.scope = self.scope
        return ctx

    @property
    def saved(self) -> tuple[Any, ...]:
        return self._widened_saves or self.saver.saved

    @property
    def training(self) -> bool:
        """Whether both the graph and the node's module were training when forward ran."""
        return self._pass.training and self.scope not in self._pass.evaluating

    @property
    def mode(self) -> Mode:
        shared = self._pass
        return Mode(shared.training, shared.evaluating, shared.lean or self.rerun, shared.checks)

    @property
    def key(self) -> Tensor | None:
        """This step's (seed, counter) for a `random` op, kept until backward ends. None in
        evaluation, unless the op `draws`."""
        return self._pass.key if self.training or self._draws else None

    def defer(self, kernel: str, outs: Any, ins: Any, params: Sequence[Any] = ()) -> None:
        """Queues a launch that changes lasting state, such as running statistics. It runs once, and
        only if the whole pass succeeds."""
        launch = Launch(kernel, outs, ins, params, self.label)
        self._pass.deferred.setdefault(self._index, []).append(launch)

    def snapshot(self, operand: Any) -> Any:
        """The operand, or a copy if it would change before backward reads it."""
        if isinstance(operand, Tensor) and operand.buffer in self._pass.overwritten:
            return self.copy(self.empty(*operand.spec), operand)
        return operand

    def journal(self, state: Tensor) -> Journal:
        """This node's undo log for lasting state (outer, n, inner) that it writes in place."""
        assert self._pass.storage is not None
        return self.saver.journal(self._pass.storage, state)

    def empty(self, shape: Shape, dtype: np.dtype) -> Tensor:
        return self.engine.memory.empty(shape, dtype, self.label)

    def output(self) -> Tensor:
        shape, dtype = self.spec
        return self.engine.memory.empty(shape, dtype, self.label)

    def map(
        self, formula: str | None, out: Tensor, *operands: Any, dtype: np.dtype | None = None
    ) -> Tensor:
        """`out = formula(*operands)` on tensors and numbers, which broadcast. It computes in
        `dtype`, by default that of `out`."""
        numbers = tuple([None if isinstance(t, Tensor) else t for t in operands])
        tensors = [t for t in operands if isinstance(t, Tensor)]
        program = single(formula, out.dtype if dtype is None else dtype, numbers)
        self.launch("map", (out,), tensors, (program,))
        return out

    def copy(self, out: Tensor, source: Tensor | float) -> Tensor:
        """Copies, casts or fills."""
        dtype = source.dtype if isinstance(source, Tensor) else out.dtype
        if dtype == BOOL:
            dtype = INT64 if out.dtype == BOOL else out.dtype
        return self.map(None, out, source, dtype=dtype)

    def full(self, shape: Shape, dtype: np.dtype, number: float) -> Tensor:
        return self.copy(self.empty(shape, dtype), number)

    def cast(self, tensor: Tensor, dtype: np.dtype) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        return self.copy(self.empty(tensor.shape, dtype), tensor)

    def contiguous(self, tensor: Tensor) -> Tensor:
        if tensor.contiguous:
            return tensor
        return self.copy(self.empty(tensor.shape, tensor.dtype), tensor)

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        """A view if the strides allow one, else a view of a copy."""
        view = tensor.view(shape) or self.contiguous(tensor).view(shape)
        assert view is not None
        return view
