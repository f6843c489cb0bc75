"""The map kernel, and the arguments of any kernel that runs an elementwise program."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from graph.engines.dtypes import FLOAT32, INT64, is_narrow, widened
from graph.engines.gpu.lowering import merged
from graph.engines.program import Program
from graph.engines.tensor import MAX_RANK, Shape, Tensor
from graph.engines.wgpu.lowering import Lowering
from graph.engines.wgpu.shader import TYPES


def axes(numbers: Shape, padding: int = 0) -> Shape:
    """A number for each axis as WGSL's `Axes`, which begins with the innermost."""
    return *numbers[::-1], *[padding] * (MAX_RANK - len(numbers))


def _rank_class(ndim: int) -> int:
    """The rank that a shader is compiled for. Each axis costs a division, and each rank costs a
    pipeline, so there are only three."""
    return next(rank for rank in (1, 3, MAX_RANK) if ndim <= rank)


def _cast(value: str, source: np.dtype, target: np.dtype) -> str:
    """The WGSL that converts a value. A narrow float is held as a float32, rounded only once."""
    source = widened(source)
    if source == widened(target):
        return value
    cast = f"cast_{TYPES[source.name]}_to_{TYPES[target.name]}({value})"
    return f"cast_{TYPES[target.name]}_to_f32({cast})" if is_narrow(target) else cast


@lru_cache(maxsize=4096)
def _statements(program: Program, outs: tuple[np.dtype, ...], ins: tuple[Any, ...]) -> str:
    """Straight code, which loads all before it stores any, so that an output may be an input."""
    values = [
        "product"
        if dtype is None
        else _cast(f"load_in{n}(offset(place, args.in{n}_strides))", dtype, program.dtype)
        for n, dtype in enumerate(ins)
    ]
    values += [f"args.constant{n}" for n in range(len(program.constants))]
    for formula, registers in program.steps:
        arguments = ", ".join(f"r{register}" for register in registers)
        values.append(f"formula_{formula}_{TYPES[program.dtype.name]}({arguments})")
    lines = [f"let r{register} = {value};" for register, value in enumerate(values)]
    for n, (register, dtype) in enumerate(zip(program.outputs, outs)):
        value = _cast(f"r{register}", program.dtype, dtype)
        lines.append(f"store_out{n}(offset(place, args.out{n}_strides), {value});")
    return "\n    ".join(lines)


def mapping(
    program: Program, outs: Sequence[Tensor], ins: Sequence[Tensor | None]
) -> dict[str, Any]:
    """What `run_program` needs. The tensors have one shape, and None stands for the product."""
    dtypes = tuple([t.dtype for t in outs]), tuple([t and t.dtype for t in ins])
    arguments: dict[str, Any] = {"PROGRAM": _statements(program, *dtypes)}
    arguments |= {"shape": axes(outs[0].shape, 1), "RANK": _rank_class(outs[0].ndim)}
    for prefix, tensors in (("out", outs), ("in", ins)):
        for n, t in enumerate(tensors):
            if t is not None:
                arguments |= {f"{prefix}{n}": t, f"{prefix}{n}_strides": axes(t.strides)}
    number: Any = {FLOAT32: float, INT64: np.int64}.get(program.dtype, np.float64)
    return arguments | {f"constant{n}": number(it) for n, it in enumerate(program.constants)}


def map_(to: Lowering, outs: Sequence[Tensor], ins: Sequence[Tensor], program: Program) -> None:
    tensors = merged([*outs, *[t.broadcast(outs[0].shape) for t in ins]])
    to.threads("map", outs[0].size, **mapping(program, tensors[: len(outs)], tensors[len(outs) :]))


LOWERINGS = [map_]
