"""Checks that a trace can train the tensors that it uses, as PyTorch would have trained them."""

from __future__ import annotations

from collections.abc import Container, Iterable

import torch

from graph.engines.errors import warn_user
from graph.torch.errors import Refused, TracingWarning
from graph.torch.step.guards import Guarded
from graph.torch.tensors.arrays import array_of
from graph.torch.tensors.dtypes import on_two_devices
from graph.torch.tensors.history import leaves_behind
from graph.torch.tensors.overlaps import overlapping


def check_loss(guarded: Guarded, optimized: Container[int]) -> None:
    """`optimized` has the ids of the optimizer's parameters."""
    trace = guarded.trace
    if not trace.returned:
        raise Refused("the function returns no tensor, and its first tensor must be the loss")
    loss = trace.program.outputs[0]
    if not loss.dtype.is_floating_point or any(n != 1 for n in loss.shape):
        raise Refused(
            f"the function's first tensor is the loss, but it is {loss.dtype} with "
            f"{loss.ndim} axes, not one float: return the loss first, or give the model its labels"
        )
    if not loss.requires_grad:
        raise Refused(
            "the loss does not require grad: it is detached, or all that it uses is frozen. For a "
            "step that is forward only, leave out the optimizer"
        )
    if not any(id(t) in optimized for t in trace.captured):
        raise Refused(
            "the function uses none of the optimizer's parameters: if the model's were replaced, "
            "as by load_state_dict(assign=True), make the optimizer and the step again"
        )
    for t, p in zip(trace.captured, guarded.borrowed):
        if p is None and t.requires_grad and id(t) in optimized:
            if t.device != trace.device:
                raise Refused(f"{guarded.name(t)} {on_two_devices(t.device, trace.device)}")
            raise Refused(
                f"{guarded.name(t)} trains, but its elements do not fill its memory (its strides "
                f"are {t.stride()}): give it memory of its own with p.data = p.data.contiguous()"
            )
    check_history(trace.captured, optimized)
    if (stale := trace.stale_save) and stale.is_error:
        raise Refused(f"{stale.message}, which PyTorch forbids: use an op that is not in place")
    if stale:
        warn_user(
            f"{stale.message}. Eager PyTorch would compute the gradient from the new values, and a "
            "compiled step uses those that forward saw. To have them agree, change it after the "
            "step, or let forward use a clone()",
            TracingWarning,
        )


def check_grad_hooks(guarded: Guarded, optimized: Container[int], accumulate: int) -> None:
    """A hook of `register_post_accumulate_grad_hook` expects `.grad` after each backward."""
    for t in guarded.trace.captured:
        if t.requires_grad and t._post_accumulate_grad_hooks:
            if id(t) not in optimized:
                problem = "it is not the optimizer's: add it to the optimizer"
            elif accumulate > 1:
                problem = "the step sums gradients elsewhere: use accumulate=1"
            else:
                continue
            raise Refused(
                f"{guarded.name(t)} has a hook that waits for its .grad, but {problem}, or "
                "remove the hook"
            )


def check_history(tensors: Iterable[torch.Tensor], optimized: Container[int]) -> None:
    """Gradients stop at the step's edge, so nothing before it may be waiting for them."""
    if any(id(t) in optimized for t in leaves_behind(tensors)):
        raise Refused(
            "the function uses a tensor that was computed outside it from the optimizer's "
            "parameters, which would get no gradient through it: compute it inside the "
            "function, or detach() it"
        )


def check_overlaps(guarded: Guarded, optimized: Container[int]) -> None:
    """A graph takes two tensors for two values, and so cannot show one a write to the other."""
    trace, arrays = guarded.trace, [*map(array_of, guarded.trace.captured)]
    written = {at - guarded.arguments for at in trace.written}
    trained = {at for at, t in enumerate(trace.captured) if t.requires_grad and id(t) in optimized}
    if pair := overlapping(arrays, written, trained):
        first, second = [guarded.name(trace.captured[at]) for at in pair]
        raise Refused(
            f"{first} and {second} share memory, and the step writes to it: to tie them, use the "
            "same tensor in both places, or else clone() one"
        )
