"""What a step's graph does besides computing its outputs. Each op wraps the first output, so
that it runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from graph import ops
from graph.compile.passes.splitting import Piecewise
from graph.core.context import Context, copy_program
from graph.core.leaves import apply
from graph.core.parameter import Parameter
from graph.core.value import Value
from graph.engines.base import Engine
from graph.engines.tensor import Spec, Tensor
from graph.torch.lower.pass_through import PassThrough


def assigning(x: Value, parameter: Parameter, value: Value) -> Value:
    """`x`, with an effect: the parameter, which may train, gets the value once the pass has
    succeeded, and before an optimizer updates it."""
    return apply(PassThrough("assign", _assign), x, parameter, ops.stop_gradient(value))


def _assign(ctx: Context, parameter: Tensor, value: Tensor) -> None:
    value = ctx.copy(ctx.empty(*value.spec), value)  # it may view state that changes first
    ctx.defer("map", (parameter,), (value,), (copy_program(value.dtype),))


def copying_out(x: Value, value: Value, to: dict[int, Any], key: int) -> Value:
    """`to[key]` gets a copy of the value before backward starts. An output would keep its place in
    the workspace to the very end, where this lets backward use that memory again. Logits that are
    made in tiles are copied in tiles."""

    def copy(spec: Spec, engine: Engine, piece: Tensor, cut: Callable[[Tensor], Tensor]) -> None:
        if key not in to:
            to[key] = engine.memory.new_result(*spec)
        engine.launch("map", (cut(Tensor.of(to[key])),), (piece,), (copy_program(spec.dtype),))

    def call(ctx: Context, t: Tensor) -> None:
        ctx.engine.call(Piecewise(partial(copy, t.spec)), [t], list, ctx.label)

    return apply(PassThrough("output", call), x, ops.stop_gradient(value))
