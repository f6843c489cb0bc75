"""Records `torch.autograd.grad`, and refuses the uses of autograd that a graph cannot take over."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

from graph.torch.ir.program import OVERWRITE, Builtin, Var
from graph.torch.ir.schemas import aten
from graph.torch.tensors.dtypes import CPU
from graph.torch.trace.handlers.backward_hooks import GRAD, registered_hooks
from graph.torch.trace.interception import intercepts
from graph.torch.trace.modes import FUNCTION_HANDLERS, OP_HANDLERS, WHILE_RECORDING, handles
from graph.torch.trace.recording import Recorder
from graph.torch.trace.sections import pass_through, record_builtin

OWN_NODE = Builtin("identity")
"""(tensors): its one tensor. A rule may return its operand as it is, and without this the two would
share a gradient."""


@handles(FUNCTION_HANDLERS, torch.autograd.grad)
def _grad(recorder: Recorder, outputs: Any, inputs: Any, **options: Any) -> tuple[Any, ...]:
    if not all(isinstance(it, torch.Tensor) for it in (*outputs, *inputs)):
        raise recorder.refuse("a compiled step has no gradient edges: pass the tensors themselves")
    if any(map(is_functorch_wrapped_tensor, outputs)):
        # torch.func keeps a tape of its own, whose backward makes calls that can be recorded.
        return torch.autograd.grad(outputs, inputs, **options)
    given = torch.autograd._tensor_or_tensors_to_tuple(options["grad_outputs"], len(outputs))
    create_graph, batched = options["create_graph"], options["is_grads_batched"]
    with torch.set_grad_enabled(create_graph):
        seeds: Any = torch.autograd._make_grads(outputs, given, batched)
        used = _used(recorder, outputs, inputs, options["allow_unused"])
        wanted = [t for t, it in zip(inputs, used) if it]
        rows = zip(*[it.unbind() for it in seeds]) if batched else [seeds]
        found = zip(*[_record(recorder, outputs, row, wanted, create_graph) for row in rows])
        grads = iter([torch.stack(it) if batched else it[0] for it in found])
        results = [next(grads) if it else None for it in used]
    if options["materialize_grads"]:
        zeros = [torch.zeros_like(t, requires_grad=create_graph) for t in inputs]
        results = [zero if it is None else it for it, zero in zip(results, zeros)]
    return tuple(results)


def _record(
    recorder: Recorder, outputs: Any, seeds: Any, inputs: list[torch.Tensor], create_graph: bool
) -> list[torch.Tensor]:
    wanted = [*map(recorder.var, inputs)]
    args = {
        "outputs": [*map(recorder.var, outputs)],
        "seeds": [recorder.var(seed.to(t.dtype)) for seed, t in zip(seeds, outputs)],
        "inputs": wanted,
        "last": [len(_reached([it]).intersection(wanted)) == 1 for it in wanted],
        "hooks": registered_hooks(recorder),
    }
    for var in wanted:
        if var.call is not None and var.call.op is not OWN_NODE:
            pass_through(recorder, var, OWN_NODE)
    return record_builtin(recorder, GRAD, args, inputs, [create_graph] * len(inputs))


def _used(recorder: Recorder, outputs: Any, inputs: Any, allow_unused: bool) -> list[bool]:
    """For each input, whether a gradient reaches it. The errors are eager PyTorch's kind."""
    for what, tensors in (("output", outputs), ("input", inputs)):
        for position, t in enumerate(tensors):
            if not t.requires_grad:
                raise RuntimeError(f"autograd.grad: {what} {position} does not require grad")
    reached = _reached([*map(recorder.var, outputs)])
    used = [recorder.var(t) in reached for t in inputs]
    if not (allow_unused or all(used)):
        raise RuntimeError(
            f"autograd.grad: input {used.index(False)} has not been used in the graph: "
            "pass allow_unused=True if that is intended"
        )
    return used


def _reached(outputs: Sequence[Var]) -> set[Var]:
    reached, pending = set(), [*outputs]
    while pending:
        if (var := pending.pop()) in reached or not var.requires_grad:
            continue
        reached.add(var)
        if (call := var.call) is not None and call.op is not aten.detach.default:
            pending += call.operands[:1] if call.op is OVERWRITE else call.operands
    return reached


@handles(FUNCTION_HANDLERS, torch.Tensor.backward, torch.autograd.backward)
def _backward(recorder: Recorder, *args: Any, **kwargs: Any) -> None:
    raise recorder.refuse(
        "the function calls backward(), which the compiled step does itself: return the loss, and "
        "pass the optimizer to compile_step. To compute with a gradient, use torch.autograd.grad"
    )


_NO_GRAD_ATTRIBUTE = (
    "the function uses .grad, as zero_grad(), clipping and an optimizer's step() do, but the "
    "compiled step computes the gradients after the function has returned: return the loss, and "
    "pass the optimizer and max_grad_norm to compile_step. To change a gradient, use a hook, and "
    "to compute with one, use torch.autograd.grad"
)


@handles(FUNCTION_HANDLERS, torch.Tensor.grad.__get__)  # type: ignore[attr-defined]
def _get_grad(recorder: Recorder, t: torch.Tensor) -> None:
    # Module.to() would move a gradient along with its parameter.
    if t.requires_grad and sys._getframe(2).f_code is not torch.nn.Module._apply.__code__:
        raise recorder.refuse(_NO_GRAD_ATTRIBUTE)


@handles(FUNCTION_HANDLERS, torch.Tensor.grad.__set__)  # type: ignore[attr-defined]
def _set_grad(recorder: Recorder, t: torch.Tensor, grad: torch.Tensor | None) -> None:
    if grad is not None:
        raise recorder.refuse(_NO_GRAD_ATTRIBUTE)


@intercepts(saved_tensors_hooks, "__enter__")
def _saved_tensors_hooks(recorder: Recorder, enter: Any, hooks: Any) -> None:
    if type(hooks) is not save_on_cpu or recorder.device != CPU:  # or that changes nothing
        raise recorder.refuse(
            "a compiled step plans for itself what backward keeps, and would not call these "
            "saved-tensor hooks: to save memory, use memory_budget or torch.utils.checkpoint"
        )
    enter(hooks)


@handles(OP_HANDLERS, aten._make_dual, aten._unpack_dual, aten._fw_primal)
def _forward_mode(recorder: Recorder, *args: Any) -> None:
    raise recorder.refuse(
        "torch.autograd.forward_ad is not supported: use torch.func.jvp inside the function, or "
        "torch.autograd.grad"
    )


@handles(OP_HANDLERS, aten._efficientzerotensor)
def _zeros(recorder: Recorder, op: Any, args: dict[str, Any]) -> torch.Tensor:
    """torch.func makes ZeroTensors, which have no memory and bypass the usual kernels."""
    return recorder.record(aten.zeros.default, args)


@contextmanager
def _apart_from_the_callers_autograd(recorder: Recorder) -> Iterator[None]:
    if forward_ad._current_level >= 0:
        _forward_mode(recorder)
    # Saved-tensor hooks that are open around the trace must not be given its fake tensors.
    before = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(before)


WHILE_RECORDING.append(_apart_from_the_callers_autograd)
