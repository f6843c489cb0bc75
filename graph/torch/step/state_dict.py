"""A compiled step's counters and waiting calls, as a dict that `torch.save` can hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from graph.compile.step.group import StepGroup
from graph.compile.update.window import NUMBERS, Progress
from graph.engines.errors import GraphError
from graph.torch.step.optimizers.binding import parameters_of
from graph.torch.step.options import StepOptions
from graph.torch.tensors.arrays import tensor_of


def progress_of(group: StepGroup, optimizers: list[Any], options: StepOptions) -> dict[str, Any]:
    """Its "sums" go by the parameters' positions, as the optimizer's own state does."""
    if group.optimizer is None:  # there has been no call yet
        weight = None if options.weight is None else 0.0
        return dict(zip(NUMBERS, (options.accumulate, 0, weight, 0, None, 0, 1)), sums={})
    record, sums = group.progress(), {}
    positions = {id(t): at for at, t in enumerate(parameters_of(optimizers))}
    p: Any
    for p, array in record.sums.items():
        sums[positions[id(p.tensor)]] = tensor_of(array.transpose(np.argsort(p.order)).copy())
    return {name: getattr(record, name) for name in NUMBERS} | {"sums": sums}


def check_progress(state: Any, optimizers: list[Any], options: StepOptions) -> dict[str, Any]:
    """A copy of it, if this step can go on from there."""
    if not isinstance(state, Mapping) or state.keys() != {*NUMBERS, "sums"}:
        raise GraphError("load_state_dict takes what the state_dict of a compiled step returned")
    if not optimizers:
        raise GraphError("a step that is forward only has no state to load")
    saved = state["accumulate"], state["weight"] is not None
    if state["calls"] and saved != (options.accumulate, options.weight is not None):
        raise GraphError(
            f"{state['calls']} calls are waiting in this state, and need a step with "
            f"accumulate={saved[0]} and {'a' if saved[1] else 'no'} weight"
        )
    shapes = dict(enumerate(t.shape for t in parameters_of(optimizers)))
    for at, total in state["sums"].items():
        if total.shape != shapes.get(at):
            raise GraphError(
                f"the waiting gradient of parameter {at} has shape {tuple(total.shape)}, which "
                "the optimizer has no such parameter for"
            )
    return {**state, "sums": {at: total.clone() for at, total in state["sums"].items()}}


def resume(group: StepGroup, state: dict[str, Any], optimizers: list[Any]) -> None:
    assert group.optimizer is not None
    tensors, params = parameters_of(optimizers), list[Any](group.optimizer.params)
    totals = {id(tensors[at]): total for at, total in state["sums"].items()}
    sums = {p: p.view_of(totals[id(p.tensor)].cpu()) for p in params if id(p.tensor) in totals}
    trainable = {p: p.tensor.requires_grad for p in params}
    if any(not trainable[p] for p in sums):
        raise GraphError("requires_grad changed while gradients were being accumulated")
    fields = {name: state[name] for name in NUMBERS}
    group.resume(Progress(step=None, trainable=trainable, sums=sums, before={}, **fields))
