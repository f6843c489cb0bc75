"""Saved-tensor hooks that make a pin of whatever autograd saves, and change nothing else."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves

from arena._shim import Heap, Hooks, Pin, Saved
from arena.diagnostics import sites

_autograd = torch._C._autograd
if not hasattr(_autograd.SavedTensor, "data"):
    raise RuntimeError(
        f"track needs PyTorch 2.10 or later, and this is {torch.__version__}, which does not show "
        "what its nodes have saved: pip install 'pinarena[torch]'"
    )
_disable_hooks = _autograd._saved_tensors_hooks_disable
_saved_tensors = BackwardCFunction.saved_tensors
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def address_of(tensor: Any) -> int:
    """Where a tensor's storage starts, or 0 if it has none of its own, as a sparse tensor."""
    if type(tensor) in _PLAIN:
        try:
            return tensor.data_ptr() - tensor.storage_offset() * tensor.itemsize
        except RuntimeError:
            return 0
    # A subclass that wraps other tensors, or only pretends to have data, overrides dispatch.
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return 0
    with torch._C.DisableTorchFunction():
        return address_of(tensor.data.as_subclass(torch.Tensor))


def hooks_for(heap: Heap, on_unpack: Callable[[Hooks, Pin | None], bool]) -> Hooks:
    return Hooks(heap, _PLAIN, address_of, functools.partial(_modified, heap), on_unpack)


def installed(hooks: Hooks) -> AbstractContextManager[object]:
    outer = _users_hooks()
    inner = _Chained(hooks, outer) if outer else hooks
    return saved_tensors_hooks(inner.pack, inner.unpack)


class _Packed(NamedTuple):
    value: Any
    saves: list[Saved]


class _Chained(NamedTuple):
    """Only the innermost hooks run, so these call the user's, and pin what those keep."""

    hooks: Hooks
    outer: tuple[Any, Any]

    def pack(self, tensor: Any) -> _Packed:
        value = self.outer[0](tensor)
        return _Packed(value, [*map(self.hooks.pack, filter(torch.is_tensor, tree_leaves(value)))])

    def unpack(self, packed: _Packed) -> Any:
        for saved in packed.saves:
            self.hooks.note_unpack(saved)
        return self.outer[1](packed.value)


def _users_hooks() -> tuple[Any, Any] | None:
    top = _autograd._top_saved_tensors_default_hooks(True)
    owner = top and getattr(top[0], "__self__", None)
    return owner.outer if isinstance(owner, _Chained) else None if isinstance(owner, Hooks) else top


def _modified(heap: Heap, saved: Saved) -> RuntimeError:
    """It starts with PyTorch's own words, which programs look for."""
    tensor, node = saved.tensor, torch._C._current_autograd_node()
    site = saved.pin and sites.shortened(sites.named(heap, saved.pin._label_number).site)
    saver = (node.name() if node else "autograd") + (f" at {site}" if site else "")
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: [{tensor.type()} {list(tensor.shape)}] is at version {tensor._version}; "
        f"expected version {saved.version} instead. It was saved by {saver}."
    )


@functools.wraps(_disable_hooks)
def _disable_unless_users(message: str, fail_if_non_empty: bool = True) -> None:
    """torch.func raises under any saved-tensor hooks. Under ours alone, it only turns them off."""
    _disable_hooks(message, fail_if_non_empty and _users_hooks() is not None)


def _saved_tensors_with_leaves(ctx: Any) -> tuple[Any, ...]:
    """`ctx.saved_tensors`, with each saved leaf itself, as it is when there are no hooks. Under
    hooks PyTorch gives a new tensor in its place, which lacks the leaf's class and attributes."""
    packed = [it and it.data for it in ctx._raw_saved_tensors]
    tensors = _saved_tensors.__get__(ctx)
    if not packed:  # inside `jvp` these are the tensors of `save_for_forward`, which no hook sees
        return tensors
    return tuple(
        saved.tensor if isinstance(saved, Saved) and saved.is_original else tensor
        for saved, tensor in zip(packed, tensors, strict=True)
    )


# Both stay for good, since a backward may come after the `with`. Neither changes anything for a
# graph that was not tracked.
_autograd._saved_tensors_hooks_disable = _disable_unless_users
BackwardCFunction.saved_tensors = property(_saved_tensors_with_leaves)


def live_saves(tensors: Iterable[Any]) -> Iterator[tuple[Saved, str]]:
    """Each save in the graphs behind these tensors, with the name of its node."""
    with torch._C.DisableTorchFunction():
        waiting = [*filter(None, map(_node_behind, tensors))]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        yield from ((saved, node.name()) for saved in _saved_by(node))
        following = {it for it, _ in node.next_functions if it} - seen
        seen |= following
        waiting += following


def _node_behind(tensor: Any) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that was made under no_grad, and whose base has been written
        return None


def _saved_by(node: Any) -> Iterator[Saved]:
    for name in _saved_attributes(node.__class__):
        try:
            raw = getattr(node, name)
        except RuntimeError:  # backward has released them
            continue
        for it in raw if isinstance(raw, tuple) else (raw,):
            packed = it and it.data
            if isinstance(packed, Saved | _Packed):
                yield from packed.saves if isinstance(packed, _Packed) else (packed,)


@functools.cache
def _saved_attributes(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
