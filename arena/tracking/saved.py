"""Saved-tensor hooks that make a pin of whatever autograd saves, and change nothing else."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves

from arena._shim import Heap, Pin
from arena.diagnostics import sites

_autograd = torch._C._autograd
if not hasattr(_autograd.SavedTensor, "data"):
    raise RuntimeError(
        f"track: PyTorch {torch.__version__} does not show what its nodes have saved; "
        "pip install 'torch==2.13.*'"
    )
_disable_hooks = _autograd._saved_tensors_hooks_disable
_saved_tensors = BackwardCFunction.saved_tensors
_PLAIN = (torch.Tensor, torch.nn.Parameter)

LABEL = "autograd"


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


class Saved:
    """What a node keeps in place of a tensor. Its pins end when the node lets go of it."""

    # Slots are cleared in sorted order, so a block is unpinned before its tensor is freed.
    __slots__ = ("heap", "is_original", "pins", "value", "version")
    heap: Heap
    is_original: bool
    pins: list[Pin | None]
    value: Any
    version: int


class Hooks:
    """Only the innermost hooks run, so these call any that the user has around them."""

    def __init__(self, heap: Heap, on_unpack: Callable[[Pin | None], object]) -> None:
        self._hold_at, self._heap, self._on_unpack = heap._hold_at, heap, on_unpack
        self._outer = _users_hooks()

    def pack(self, tensor: Any) -> Saved:
        saved = Saved()
        saved.heap = self._heap
        # A node that kept its own output would form a cycle that no collector sees.
        saved.is_original = tensor.is_leaf and not self._outer
        if self._outer:
            saved.value = self._outer[0](tensor)
            kept = filter(torch.is_tensor, tree_leaves(saved.value))
            saved.pins = [self._hold_at(address_of(it), LABEL) for it in kept]
            return saved
        saved.value = tensor if saved.is_original else tensor.detach()
        saved.version = tensor._version
        saved.pins = [self._hold_at(address_of(tensor), LABEL)]
        return saved

    def unpack(self, saved: Saved) -> Any:
        for pin in saved.pins:
            self._on_unpack(pin)
        if self._outer:
            return self._outer[1](saved.value)
        # PyTorch leaves this check to the hooks when there are any.
        if saved.value._version != saved.version:
            raise RuntimeError(self._modified(saved))
        return saved.value

    def _modified(self, saved: Saved) -> str:
        tensor, (pin,), node = saved.value, saved.pins, torch._C._current_autograd_node()
        site = pin and sites.shortened(sites.named(self._heap, pin._label_number).site)
        return (
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: [{tensor.type()} {list(tensor.shape)}] is at version {tensor._version}; "
            f"expected version {saved.version} instead. It was saved by "
            f"{node.name() if node else LABEL}{f' at {site}' if site else ''}."
        )


def _users_hooks() -> tuple[Any, Any] | None:
    top = _autograd._top_saved_tensors_default_hooks(True)
    ours = top and getattr(top[0], "__self__", None)
    return ours._outer if isinstance(ours, Hooks) else top


@functools.wraps(_disable_hooks)
def _disable_ours_quietly(message: str, fail_if_non_empty: bool = True) -> None:
    """torch.func refuses to run under saved-tensor hooks. Ours it may just switch off."""
    _disable_hooks(message, fail_if_non_empty and _users_hooks() is not None)


def _with_the_leaves_themselves(ctx: Any) -> tuple[Any, ...]:
    """Under hooks a custom function gets new tensors back, with no class or attribute of theirs."""
    packed = [it and it.data for it in ctx._raw_saved_tensors]
    return tuple(
        saved.value if isinstance(saved, Saved) and saved.is_original else tensor
        for saved, tensor in zip(packed, _saved_tensors.__get__(ctx))
    )


# Neither does anything for a graph that was not tracked. A backward may come after the `with`.
_autograd._saved_tensors_hooks_disable = _disable_ours_quietly
BackwardCFunction.saved_tensors = property(_with_the_leaves_themselves)


def standing(heap: Heap, tensors: Iterable[Any]) -> Iterator[tuple[Pin, str]]:
    """Each pin on `heap` in the graphs behind these tensors, with the name of its node."""
    with torch._C.DisableTorchFunction():
        waiting = [*filter(None, map(_node_behind, tensors))]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        for saved in _saved_by(node):
            yield from ((pin, node.name()) for pin in saved.pins if pin and saved.heap is heap)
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
            if it and isinstance(it.data, Saved):
                yield it.data


@functools.cache
def _saved_attributes(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
