"""What a compiled step keeps from the calls between two updates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from graph.compile.record.recorder import Gradients, Recorder
from graph.compile.update.accumulate_grad import accumulation
from graph.core.context import copy_program
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.engines.base import Engine
from graph.engines.dtypes import widened
from graph.engines.errors import warn_user
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Spec, Tensor


class Progress(NamedTuple):
    """A step's counters and its waiting calls, as a file or a copy of its optimizer holds them."""

    step: object
    """The same token in each record of one step."""
    accumulate: int
    calls: int
    weight: float | None
    """The sum of the calls' weights, or None if the step has no `weight`."""
    trainable: dict[Parameter, bool]
    """Each of its optimizers' parameters, with the `requires_grad` that the calls saw."""
    sums: dict[Parameter, np.ndarray]
    before: dict[State, np.ndarray]
    """What a skipped update goes back to."""
    skipped: int
    grad_norm: float | None
    rank: int
    ranks: int


NUMBERS = "accumulate", "calls", "weight", "skipped", "grad_norm", "rank", "ranks"
"""The fields of `Progress` that files and state dicts hold as they are."""


def drop_unclaimed(unclaimed: list[Progress]) -> None:
    """An optimizer is about to update, so these loaded records can no longer be resumed."""
    waiting = [it for it in unclaimed if it.calls]
    unclaimed.clear()
    for it in waiting:
        warn_user(
            f"the gradients of {it.calls} calls were waiting when this optimizer was saved or "
            "copied, and are now dropped: to use them, first compile a step with the same "
            f"optimizers, accumulate={it.accumulate} and "
            f"{'no' if it.weight is None else 'a'} weight",
            RuntimeWarning,
        )


def sum_spec(parameter: Parameter) -> Spec:
    """The spec of any sum or mean of its gradients, which is never narrow."""
    return Spec(parameter.shape, widened(parameter.dtype))


class SumOverCalls:
    """A transform that keeps the gradients of each call but the last, and then passes on their sum
    with that call's. A parameter that no call reached gets no gradient."""

    def __init__(self, parameters: Sequence[Parameter], engine: Engine) -> None:
        self._parameters, self._engine = parameters, engine
        self._sums: dict[Parameter, State] = {}

    def __call__(self, recorder: Recorder, grads: Gradients) -> Gradients:
        ctx, waiting = recorder.ctx, recorder.variant.window.summed
        if not recorder.variant.calls:
            sums = [self.sum_of(p).tensor for p in grads]
            adds = [p in waiting for p in grads]
            recorder.updates += accumulation(sums, list(grads.values()), adds)
            return {}
        earlier = {p: self.sum_of(p).tensor for p in self._parameters if p in waiting}
        return {
            p: ctx.map("add", ctx.empty(*sum_spec(p)), earlier[p], grad) if p in earlier else grad
            for p, grad in grads.items()
        } | {p: total for p, total in earlier.items() if p not in grads}

    def sum_of(self, parameter: Parameter) -> State:
        if parameter not in self._sums:
            self._sums[parameter] = State(*sum_spec(parameter), self._engine)
        return self._sums[parameter]


def divide_by_calls(recorder: Recorder, grads: Gradients) -> Gradients:
    """The transform that makes a mean of a sum over calls that all weigh the same."""
    ctx, divisor = recorder.ctx, recorder.variant.calls
    if divisor <= 1:
        return grads
    return {p: ctx.map("divide", ctx.empty(*sum_spec(p)), t, divisor) for p, t in grads.items()}


class Snapshots:
    """Copies of the state that the calls before an update have changed, in case it is skipped."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._copies: dict[State, State] = {}

    def take(self, recorder: Recorder, states: Iterable[State]) -> None:
        """The launches go first in the trace, since a node may write its state in place."""
        for state in states:
            outs: tuple[Tensor] = (self.copy_of(state).tensor,)
            program = copy_program(state.tensor.dtype)
            launch = Launch("map", outs, (state.tensor,), (program,), "snapshot", Phase.FORWARD)
            recorder.tracer.instructions.insert(0, launch)

    def copy_of(self, state: State) -> State:
        if state not in self._copies:
            self._copies[state] = State(*state.tensor.spec, self._engine)
        return self._copies[state]

    def restore(self, states: Iterable[State]) -> None:
        for state in states:
            state.write(self._copies[state].read())
