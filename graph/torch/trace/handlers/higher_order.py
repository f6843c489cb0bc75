"""Records the calls that take a function: checkpoints, `torch.cond` and other higher-order ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._functorch.autograd_function import custom_function_call
from torch._higher_order_ops import utils as higher_order
from torch._higher_order_ops.cond import cond_op
from torch._ops import HigherOrderOperator
from torch.utils import _pytree as pytree
from torch.utils import checkpoint

from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.trace.aliasing import Alias
from graph.torch.trace.interception import intercepts
from graph.torch.trace.recording import Recorder
from graph.torch.trace.sections import Section, repeated
from graph.torch.versions import pytorch_is_at_least


@contextmanager
def _checkpointed(recorder: Recorder) -> Iterator[None]:
    outer, token = recorder.locate, object()
    tokens = (*outer().checkpoints, token)
    recorder.locate = lambda: outer()._replace(checkpoints=tokens)
    try:
        yield
    finally:
        recorder.locate = outer


def _checkpoint(recorder: Recorder, context: Any) -> Iterator[None]:
    """In place of the generator that `checkpoint` advances before and after it calls the function.
    Its other options only steer and check PyTorch's own recomputation."""
    if context is not checkpoint.noop_context_fn:
        raise recorder.refuse(
            "checkpoint's context_fn is not supported: leave it out, or use memory_budget, under "
            "which the step chooses for itself what to compute again"
        )
    with _checkpointed(recorder):
        yield


if pytorch_is_at_least(2, 14):
    intercepts(checkpoint, "_checkpoint_without_reentrant_generator_impl")(
        lambda recorder, *_, context_fn, **__: _checkpoint(recorder, context_fn)
    )
else:
    intercepts(checkpoint, "_checkpoint_without_reentrant_generator")(
        lambda recorder, original, fn, keeps_rng, context, /, *_, **__: _checkpoint(
            recorder, context
        )
    )


def reentrant_checkpoint(recorder: Recorder, fn: Any, keeps_rng: bool, *args: Any) -> Any:
    """As in PyTorch, no gradient passes through it unless one of its arguments needs one."""
    checkpoint.check_backward_validity(args)
    tracked = any(isinstance(it, torch.Tensor) and it.requires_grad for it in args)
    with _checkpointed(recorder), torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
        return fn(*args)


@intercepts(higher_order, "_hop_compile_and_call")
def _without_dynamo(recorder: Recorder, _: Any, fn: Any, args: Any, kwargs: Any = None) -> Any:
    return fn(*args, **(kwargs or {}))


@intercepts(HigherOrderOperator, "__call__")
def _higher_order(recorder: Recorder, call: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if op is cond_op:
        return _cond(recorder, *args, **kwargs)
    if op is custom_function_call:  # it leads back to Function.apply
        return call(op, *args, **kwargs)
    raise recorder.refuse(
        f"the higher-order op {op.name()} is not supported: write it in plain ops, with a Python "
        "loop of a fixed length where it repeats"
    )


def _cond(recorder: Recorder, pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    """Both branches run, and `where` chooses."""
    if not isinstance(pred, torch.Tensor):
        return (true_fn if pred else false_fn)(*operands)
    pred = pred.reshape(()).bool()
    branches = [_branch(recorder, *it, operands) for it in ((pred, true_fn), (~pred, false_fn))]

    def choose(a: Any, b: Any) -> Any:
        if a is None and b is None:
            return None
        tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
        if not (tensors and a.shape == b.shape and a.dtype == b.dtype):
            raise recorder.refuse(
                "the branches of torch.cond must return tensors of the same shapes and dtypes"
            )
        return torch.where(pred, a, b)

    return pytree.tree_map(choose, *branches)


def _branch(recorder: Recorder, taken: torch.Tensor, fn: Callable[..., Any], operands: Any) -> Any:
    """Records one branch. If it is not taken its gradient is zero, from which its backward may
    still make NaN. So each of its inputs goes through a `where`, whose gradient drops that."""
    condition, section = recorder.var(taken), Section(recorder)
    results = pytree.tree_map_only(torch.Tensor, torch.clone, fn(*operands))
    tensors = [it for it in pytree.tree_leaves(results) if isinstance(it, torch.Tensor)]
    program = section.program([], [*map(recorder.var, tensors)])
    if section.writes_outside or any(it.has_effect for it in program.calls):
        raise recorder.refuse(
            "a branch of torch.cond writes in place, checks a value or registers a hook, and a "
            "compiled step runs both branches: do that outside them"
        )
    renamed: dict[Var, Var] = {}
    for var in [it for it in program.inputs if it.requires_grad]:
        detached = recorder.emit(aten.detach.default, {"self": var}, var, False)
        args = {"condition": condition, "self": var, "other": detached}
        renamed[var] = recorder.emit(aten.where.self, args, var, True)
    recorder.calls += repeated(program.calls, renamed)
    for t, var in zip(tensors, program.outputs):
        recorder.bind(t, Alias(renamed[var]))
    return results
