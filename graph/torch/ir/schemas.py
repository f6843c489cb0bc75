"""ATen's ops, and what their schemas tell: arguments by name, writes, and functional forms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

aten, prims = torch.ops.aten, torch.ops.prims
# A schema gives the defaults of these types as bare numbers, which the op would not take back.
_ENUMS = ("ScalarType", "MemoryFormat", "Layout")


def lookup(table: dict[Any, Any], op: Any) -> Any:
    """The entry for this overload, or else the one for all the overloads of its name."""
    return table.get(op) or table.get(getattr(op, "overloadpacket", None))


@cache
def defaults(op: Any) -> dict[str, Any]:
    return {
        it.name: it.default_value
        for it in op._schema.arguments
        if it.has_default_value()
        and (it.default_value is None or not any(name in str(it.real_type) for name in _ENUMS))
    }


@cache
def argument_types(op: Any) -> dict[str, str]:
    return {it.name: str(it.type) for it in op._schema.arguments}


def by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of a call's arguments, defaults included, in the order of the schema."""
    given = defaults(op) | dict(zip(argument_types(op), args)) | kwargs
    return {name: given[name] for name in argument_types(op) if name in given}


@cache
def written_arguments(op: Any) -> tuple[str, ...]:
    return tuple(it.name for it in op._schema.arguments if it.alias_info and it.alias_info.is_write)


@cache
def functional_form(op: Any) -> Any:
    """For an op that works in place or takes `out=`, the one that returns the result. Else None."""
    arguments, written = op._schema.arguments, written_arguments(op)
    outs = tuple(it.name for it in arguments if it.is_out)
    name = op.overloadpacket.__name__
    if outs and written == outs:
        names = [name]
    elif written == (arguments[0].name,) and name.startswith("__i"):
        names = [f"__{name[3:]}"]
    elif written == (arguments[0].name,) and name.endswith("_"):
        names = [name[:-1], f"{name}functional"]
    else:
        return None
    wanted = [pair for pair in argument_types(op).items() if pair[0] not in outs]
    for packet in filter(None, [getattr(getattr(torch.ops, op.namespace), n, None) for n in names]):
        for overload in [getattr(packet, it) for it in packet.overloads()]:
            if [*argument_types(overload).items()] == wanted and not written_arguments(overload):
                return overload
    return None
