"""Records the ops that deal in a tensor's memory or layout, and not in its values."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from graph.torch.ir import schemas
from graph.torch.ir.program import Var, invoke, tensors_in
from graph.torch.ir.schemas import aten, lookup, prims
from graph.torch.tensors.dtypes import CPU
from graph.torch.trace.aliasing import PICK, Alias
from graph.torch.trace.modes import FUNCTION_HANDLERS, OP_HANDLERS, handles
from graph.torch.trace.recording import Recorder
from graph.torch.trace.symbols import SYMBOLIC

_AS_STRIDED, _SCATTER = aten.as_strided.default, aten.as_strided_scatter.default


@handles(OP_HANDLERS, aten.lift_fresh, aten.lift_fresh_copy)
def _lift(recorder: Recorder, op: Any, args: dict[str, Any]) -> torch.Tensor:
    """`torch.tensor`, and its like, have made a real tensor from Python's numbers."""
    real = args["self"]
    return real if isinstance(real, torch._subclasses.FakeTensor) else constant(recorder, real)


def constant(
    recorder: Recorder, real: torch.Tensor, device: torch.device | None = None
) -> torch.Tensor:
    """A fake tensor that stands for what a real one holds now, on its device or on this one."""
    if problem := recorder.tensor_problem(real):
        raise recorder.refuse(f"the new tensor {problem}")
    with recorder.unrecorded():
        t = torch.empty(real.shape, dtype=real.dtype, device=device or real.device)
    recorder.bind(t, Alias(Var(tuple(real.shape), real.dtype, constant=real.to(CPU, copy=True))))
    return t


def _tensor_from(make: Any) -> Any:
    def handler(recorder: Recorder, data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if isinstance(data, list | tuple) and tensors_in(data) and not args:
            device = kwargs.get("device")
            device = torch.get_default_device() if device is None else device
            t = _stacked(data).to(device, kwargs.get("dtype"))
            return t.requires_grad_(kwargs.get("requires_grad", False))
        if args or not isinstance(data, SYMBOLIC):
            return make(data, *args, **kwargs)
        return torch.full((), data, **kwargs)  # torch.tensor would fix the number

    return handler


def _stacked(data: Any) -> torch.Tensor:
    """From nested lists of numbers and of tensors with one element, which PyTorch would read."""
    if isinstance(data, list | tuple):
        items = [*map(_stacked, data)]
        device = next((it.device for it in items if not it.is_cpu), CPU)
        return torch.stack([it.to(device) for it in items])
    return data.detach().reshape(()) if isinstance(data, torch.Tensor) else torch.full((), data)


FUNCTION_HANDLERS.update({make: _tensor_from(make) for make in (torch.tensor, torch.as_tensor)})


@handles(OP_HANDLERS, torch.Tag.inplace_view)
def _change_layout(recorder: Recorder, op: Any, args: dict[str, Any]) -> torch.Tensor:
    """After `x.unsqueeze_(0)`, `x` is a view of what it was before."""
    t, functional = recorder.fake(args["self"]), schemas.functional_form(op)
    if op is aten.detach_.default and not t.requires_grad and not t._is_view():
        return args["self"]
    if op is aten.set_.source_Tensor and not (t.requires_grad and torch.is_grad_enabled()):
        _set_data(recorder, t, args["source"])
        return args["self"]
    resizes = op.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_)
    untracked = t.requires_grad and not torch.is_grad_enabled() and op is not aten.detach_.default
    if functional is None or resizes or untracked or _is_input(recorder, t):
        raise recorder.refuse(
            f"{op} changes the shape, the memory or the history of a tensor in place, which a "
            "compiled step cannot do to this one: use the op that returns a new tensor"
        )
    if op is aten.detach_.default and _is_view(recorder.alias(t)):
        raise RuntimeError("Can't detach views in-place. Use detach() instead of detach_().")
    if op is not aten.detach_.default:
        recorder.write_checks.note(t, recorder.locate())
        with recorder.unrecorded():
            t.zero_()  # autograd counts the op as a write, and refuses it where it would one
    view = dispatch(recorder, functional, **args)
    old, new = recorder.alias(t), recorder.alias(view)
    new.detached, new.in_place = op is aten.detach_.default, True
    if any(it is t for it in recorder.python_arguments):
        # The op itself would break autograd's records of the other views of a fake tensor.
        torch._C._swap_tensor_impl(t, view)
    else:  # a caller in C++, such as vmap or a composite op, would not see a swap
        with recorder.unrecorded():
            with torch.enable_grad():
                view = aten.alias.default(t)
            invoke(op, op, args)
    recorder.bind(t, new)
    recorder.bind(view, old)
    return t


def _is_view(alias: Alias) -> bool:
    """Whether it is one for eager PyTorch."""
    chain = alias.lineage()
    return not all(it.in_place for it in chain[: chain.index(alias.base)])


@handles(FUNCTION_HANDLERS, torch.Tensor.data.__set__)
def _set_data(recorder: Recorder, t: torch.Tensor, value: torch.Tensor) -> None:
    """`t` keeps its history, and moves to the memory of `value`. Its old views stay as they are."""
    with torch._C.DisableTorchFunction():
        t, value = recorder.fake(t), recorder.fake(value)
        lasting = t.requires_grad or _is_input(recorder, t)
        if lasting and (t.shape != value.shape or t.dtype != value.dtype):
            raise recorder.refuse(
                "this gives .data another shape or dtype, which a compiled step cannot do: "
                "do it before the step is called"
            )
        with _disable_current_modes():
            alias = recorder.alias(dispatch(recorder, aten.detach.default, self=value))
        alias.var = recorder.unseen_by_autograd(recorder.var(t), alias.var)
        old = recorder.alias(t)
        with recorder.unrecorded(), torch.enable_grad():
            recorder.bind(aten.alias.default(t), old)
            t.data = value
    recorder.bind(t, alias)
    recorder.inputs.update({var: alias for var, it in recorder.inputs.items() if it is old})


def _is_input(recorder: Recorder, t: torch.Tensor) -> bool:
    return recorder.alias(t) in recorder.inputs.values()


def dispatch(recorder: Recorder, op: Any, /, *given: Any, **named: Any) -> Any:
    """Records a call from inside a handler, which runs outside the recorder."""
    handler = lookup(OP_HANDLERS, op) or Recorder.record
    return handler(recorder, op, schemas.by_name(op, given, named))


def _memory_of(recorder: Recorder, op: Any, t: torch.Tensor) -> torch.Tensor:
    """Strides speak of memory, which a graph lays out as it likes. They keep their meaning only
    over a whole tensor that is contiguous, so this gives such a view of the memory of `t`."""
    alias = recorder.alias(t)
    with recorder.unrecorded():
        _ = t.grad_fn  # any use of a view brings that up to date
    is_whole = not alias.base.views_from(alias.root)
    root = recorder.tensor_of(alias.base if is_whole else alias.root)
    if root.requires_grad and not t.requires_grad:
        root = dispatch(recorder, aten.detach.default, root)
    if not root.is_contiguous():
        order = sorted(range(root.ndim), key=lambda axis: -root.stride(axis))
        root = dispatch(recorder, aten.permute.default, root, order)
    own_history = t.requires_grad and torch.is_grad_enabled() and not is_whole
    is_picked = any(view.op is PICK for view in alias.views_from(alias.root))
    if own_history or is_picked or not root.is_contiguous():
        raise recorder.refuse(
            f"{op} reads the memory of a tensor that has gaps, was detached, or was picked by a "
            "tensor: call .clone(memory_format=torch.contiguous_format) on it first"
        )
    return root


@handles(OP_HANDLERS, aten.as_strided, aten.as_strided_copy.default, prims.as_strided)
def _as_strided(recorder: Recorder, op: Any, args: dict[str, Any]) -> torch.Tensor:
    t, size, stride, offset = args.values()
    t = recorder.fake(t)
    memory = _memory_of(recorder, op, t)
    named = schemas.by_name(_AS_STRIDED, (memory, size, stride, _offset(t, offset)), {})
    view = recorder.record(_AS_STRIDED, named)
    if _is_tracked_part(t, memory):  # what it shows beyond `t` gets no gradient
        others = dispatch(recorder, aten.detach.default, memory)
        given = others, t, [*t.shape], [*t.stride()], t.storage_offset()
        mixed = recorder.record(_SCATTER, schemas.by_name(_SCATTER, given, {}))
        recorder.alias(view).var = recorder.var(
            recorder.record(_AS_STRIDED, named | {"self": mixed})
        )
    return view if op.is_view else dispatch(recorder, aten.clone.default, view)


@handles(OP_HANDLERS, _SCATTER)
def _as_strided_scatter(recorder: Recorder, op: Any, args: dict[str, Any]) -> torch.Tensor:
    t = recorder.fake(args["self"])
    memory, offset = _memory_of(recorder, op, t), _offset(t, args["storage_offset"])
    if _is_tracked_part(t, memory):
        raise recorder.refuse(f"{op} has no gradient for a part of a tensor: clone() that first")
    memory = recorder.record(op, args | {"self": memory, "storage_offset": offset})
    return dispatch(recorder, _AS_STRIDED, memory, [*t.shape], [*t.stride()], t.storage_offset())


def _is_tracked_part(t: torch.Tensor, memory: torch.Tensor) -> bool:
    return t.requires_grad and torch.is_grad_enabled() and t.numel() != memory.numel()


def _offset(t: torch.Tensor, given: Any) -> Any:
    return t.storage_offset() if given is None else given
