"""`compile_step`: a PyTorch function, its backward and its optimizer, as one replay."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graph.engines.errors import GraphError
from graph.torch.step.compiled_step import CompiledStep
from graph.torch.step.optimizers.binding import as_optimizers
from graph.torch.step.options import StepOptions


def compile_step(
    fn: Callable[..., Any],
    optimizer: Any = None,
    *,
    max_grad_norm: float | None = None,
    accumulate: int = 1,
    memory_budget: int | str | None = None,
    comm: Any = None,
    on_nonfinite: str | None = None,
    fallback: str = "warn",
    weight: Callable[..., Any] | None = None,
) -> CompiledStep:
    """A callable that does `zero_grad`, `fn`, `backward`, clipping and the optimizer's `step`.

    `fn` is a module, or any function that uses modules. Its first tensor is the loss. With no
    optimizer the step is forward only. Parameters, buffers and the optimizer's state stay PyTorch's
    own tensors, and are updated in place.

    Tensors and floats among the arguments are inputs. Other Python state is read when `fn` is
    traced: call `retrace` after changing it. An op that has no kernel here runs in PyTorch, with a
    warning, unless `fallback` is "error". `weight` takes the arguments of `fn`, and returns that
    call's weight in the mean over calls and ranks. The other options are those of `Graph.compile`.
    """
    if not callable(fn) or isinstance(fn, type):
        raise GraphError(f"compile_step takes a module or a function, not {fn!r}")
    optimizers = as_optimizers(optimizer)
    options = StepOptions(
        max_grad_norm, accumulate, memory_budget, comm, on_nonfinite, fallback, weight
    )
    options.check(trains=bool(optimizers))
    return CompiledStep(fn, optimizers, options)
