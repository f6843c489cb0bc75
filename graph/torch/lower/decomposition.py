"""Splits a call into smaller ones, by PyTorch's own definition of its op."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table

from graph.torch.errors import Unsupported
from graph.torch.ir.program import Call, Program, Var, for_cpu, invoke, map_vars, results_of
from graph.torch.trace.recording import Recorder

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def definition_of(op: Any) -> Callable[..., Any] | None:
    """The op's CompositeImplicitAutograd kernel, or else its registered decomposition. The first
    is what eager PyTorch runs, so it gives eager's gradients."""
    if torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(_COMPOSITE):
        return partial(_composite, op)
    return decomposition_table.get(op)


def _composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():  # a function mode would be handed the op itself again
        return op.decompose(*args, **kwargs)


def decompose(call: Call, definition: Callable[..., Any]) -> tuple[Program, list[Var]]:
    """A program with the call's results, and the operands of the call that are its inputs.

    It is traced on the CPU, since a definition may choose other ops for a GPU."""
    recorder = Recorder(lambda: call.place)
    fakes: dict[Var, torch.Tensor] = {}
    tracked = any(it.requires_grad for it in call.results)
    try:
        with recorder.recording(), torch.set_grad_enabled(tracked):
            for var in dict.fromkeys(call.operands):
                fakes[var] = recorder.input(
                    var.shape, var.dtype, tracked and var.requires_grad, is_leaf=False
                )
                recorder.alias(fakes[var]).var.constant = var.constant
            inputs = [*recorder.inputs]
            args = map_vars(fakes.__getitem__, for_cpu(call.args))
            returned = invoke(definition, call.op, args)
            if returned is NotImplemented:
                raise Unsupported("its decomposition does not take these arguments")
            outputs = [*map(recorder.var, results_of(returned, args, call.written))]
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"its decomposition fails with {error!r}") from error
    if recorder.captured or [it.shape for it in outputs] != [it.shape for it in call.results]:
        raise Unsupported("its decomposition does not give the same shapes")
    return Program(inputs, recorder.calls, outputs), [*fakes]
