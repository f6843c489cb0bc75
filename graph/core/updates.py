"""A graph's `updates`: the next values of parameters that do not train."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any

from graph.core.context import Context, copy_program
from graph.core.leaves import as_value
from graph.core.op import Op, result_type
from graph.core.parameter import Parameter
from graph.core.value import Value
from graph.engines.dtypes import is_float, promote
from graph.engines.errors import GraphError
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor


class PartialUpdate(Op):
    """An op whose result is its first operand with a part replaced."""

    def in_place(self) -> Op:
        """The op that writes that part into the operand, which is lasting state, and returns the
        operand. It keeps what it overwrites in `ctx.journal`."""
        raise NotImplementedError

    def deferred(self) -> Op:
        """The op that has the pass's commit write that part. Nothing reads its result."""
        raise NotImplementedError


def as_updates(given: Any) -> dict[Parameter, Value]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise GraphError(f"updates must be a dict from parameters to values, not {given!r}")
    for key in given:
        if not isinstance(key, Parameter):
            raise GraphError(f"the keys of updates must be parameters, and {key!r} is not one")
    check_frozen(given)
    return {p: as_value(value, f"the update of {p.name!r}") for p, value in given.items()}


def check_frozen(updated: Iterable[Parameter]) -> None:
    for parameter in updated:
        if parameter.requires_grad:
            raise GraphError(
                f"parameter {parameter.name!r} trains, so it cannot be in updates: "
                "set its requires_grad to False, or leave it to an optimizer"
            )


def check_one_writer(
    updated: Collection[Parameter], assigned: Container[Parameter], deferred: Sequence[Launch]
) -> None:
    """Refuses a parameter that a node updates too, as batch norm does its running statistics."""
    writers: dict[Any, list[str]] = {}
    for it in deferred if updated else ():
        writers.setdefault(it.outs[0].buffer, []).append(it.label)
    for parameter in updated:
        nodes = writers.get(parameter.state.tensor.buffer, [])
        if len(nodes) + (parameter in assigned) > 1:
            raise GraphError(
                f"parameter {parameter.name!r} would be updated twice, by {' and by '.join(nodes)}"
                f"{' and by updates' * (parameter in assigned)}: leave it out of updates"
            )


def assignments(ctx: Context, results: Mapping[Parameter, Any]) -> list[Launch]:
    """The launches that give each parameter its result, a tensor or a number. They run before the
    pass's deferred launches, so only an assignment can change what another one reads."""
    assigned = {parameter.state.tensor.buffer for parameter in results}
    launches = []
    for parameter, result in results.items():
        target, label = parameter.state.tensor, f"the update of {parameter.name!r}"
        _check_fits(label, target, result)
        if not isinstance(result, Tensor):
            result = ctx.full((), target.dtype, result)
        elif result.buffer in assigned:
            result = ctx.copy(ctx.empty(*result.spec), result)
        launches.append(Launch("map", (target,), (result,), (copy_program(result.dtype),), label))
    return launches


def _check_fits(label: str, target: Tensor, result: Any) -> None:
    dtype = result_type(result)
    if isinstance(result, Tensor):
        shape = result.shape
        fits = dtype == target.dtype or (is_float(dtype) and is_float(target.dtype))
    else:
        shape, fits = (), promote(dtype, target.dtype) == target.dtype
    if shape != target.shape:
        raise GraphError(f"{label} has shape {shape}, but the parameter has {target.shape}")
    if not fits:
        raise GraphError(f"{label} is {dtype}, but the parameter is {target.dtype}: use astype")
