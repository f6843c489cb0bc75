"""A subject that is written in PyTorch. It runs there, as one node, with autograd's gradients."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from arena import devices
from graph.core.custom import CustomOp
from graph.core.leaves import Input, apply, outputs_of
from graph.core.node import Node, NoVjpError
from graph.core.parameter import Parameter
from graph.core.schedule import reachable
from graph.core.value import Value
from graph.engines.arrays import as_array
from graph.engines.dtypes import bfloat16, is_float

TensorFunction = Callable[..., Sequence[Any]]


def loaded_torch() -> Any:
    """None if nothing has imported it, and then no subject can be written in it."""
    return sys.modules.get("torch")


def as_tensor(array: Any) -> Any:
    """A copy on the host. It keeps the order of the axes in memory, so a transpose stays one."""
    import torch

    array = np.array(devices.to_host(array), order="K")
    if array.dtype == bfloat16():
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_numpy(tensor: Any) -> np.ndarray:
    """In the tensor's own dtype."""
    tensor = tensor.detach().to_dense().cpu()
    narrow = tensor.dtype == loaded_torch().bfloat16
    return as_array(tensor, "a tensor") if narrow else tensor.numpy(force=True)


def is_module(target: Any) -> bool:
    return (torch := loaded_torch()) is not None and isinstance(target, torch.nn.Module)


def is_autograd_function(target: Any) -> bool:
    torch = loaded_torch()
    return bool(torch) and isinstance(target, type) and issubclass(target, torch.autograd.Function)


@contextmanager
def refusing_autograd_functions() -> Iterator[None]:
    """Given values, an `autograd.Function` runs its forward on them and loses its backward."""
    if not loaded_torch():
        yield
        return
    from unittest.mock import patch

    from torch.autograd.function import _SingleLevelFunction as Base
    from torch.utils._pytree import tree_leaves

    # `Function.apply` ends in a call of this, so an alias that was made earlier comes here too.
    def refuse(function: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(it, Value) for it in tree_leaves((args, kwargs))):
            raise TypeError(f"{function.__name__} is an autograd.Function, and takes only tensors")
        return super(Base, function).apply(*args, **kwargs)

    with patch.object(Base, "apply", classmethod(refuse)):
        yield


def autograd_nodes(outputs: Iterable[Any]) -> set[Any]:
    """Every node of the autograd graph behind some tensors."""
    found, pending = set(), [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return found


class TorchNode(Node):
    """`function` takes a tensor for each input. `tracked` says which floats require a gradient."""

    def __init__(
        self, name: str, function: TensorFunction, tracked: Sequence[bool], outputs: int
    ) -> None:
        super().__init__(name)
        self._function, self._tracked, self._outputs = function, tracked, outputs

    def _tensors(self, arrays: Iterable[Any]) -> list[Any]:
        pairs = zip(map(as_tensor, arrays), self._tracked, strict=True)
        return [t.requires_grad_(tracked and t.is_floating_point()) for t, tracked in pairs]

    def forward(self, *arrays: Any) -> Any:
        import torch

        with torch.inference_mode(False), torch.enable_grad():
            leaves = self._tensors(arrays)
            outputs = self._run(leaves)
        if len(outputs) != self._outputs:
            raise ValueError(f"it returned {len(outputs)} tensors: give outputs={len(outputs)}")
        self.save_for_backward((leaves, outputs))
        results = tuple(map(as_numpy, outputs))
        return results if self._outputs > 1 else results[0]

    def _run(self, leaves: list[Any]) -> Sequence[Any]:
        given = [leaf.clone() for leaf in leaves]  # which it may write in place
        before = [(t._version, t.grad_fn) for t in given]
        outputs = self._function(*given)
        for position, (t, (version, history)) in enumerate(zip(given, before)):
            if t.requires_grad and t._version != version and t.grad_fn is history:
                raise ValueError(f"it wrote to input {position} with no ctx.mark_dirty")
        held = {id(node.variable) for node in autograd_nodes(outputs) if hasattr(node, "variable")}
        if held - set(map(id, leaves)):
            raise ValueError(
                "it holds a tensor that requires a gradient, which would go unchecked: "
                "make that an argument, or make its module the subject"
            )
        return outputs

    def backward(self, grad: Any, *arrays: Any) -> list[Any]:
        import torch

        ((leaves, outputs),) = self.saved
        pairs = zip(outputs, grad if self._outputs > 1 else [grad])
        with torch.inference_mode(False):
            if seeded := [(y, as_tensor(g)) for y, g in pairs if y.requires_grad]:
                torch.autograd.backward(*zip(*seeded))
        if any(seed._version for _, seed in seeded):
            raise ValueError("its backward wrote to the gradient that it was given")
        return [None if leaf.grad is None else as_numpy(leaf.grad) for leaf in leaves]

    def vjp(self, grad: Any, *inputs: Value) -> tuple[Value, ...]:
        operands = [*inputs, *(grad if self._outputs > 1 else [grad])]
        function = partial(_gradients, self._function, len(inputs))
        node = _GradientNode(f"{self.name}_grad", function, [True] * len(operands), len(inputs))
        return outputs_of(apply(CustomOp(node, len(inputs)), *operands))


class _GradientNode(TorchNode):
    """PyTorch raises for a backward that it cannot differentiate, as a node with no vjp does."""

    def _run(self, leaves: list[Any]) -> Sequence[Any]:
        with _as_no_vjp():
            return self._function(*leaves)

    def backward(self, grad: Any, *arrays: Any) -> list[Any]:
        with _as_no_vjp():
            return super().backward(grad, *arrays)


@contextmanager
def _as_no_vjp() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise NoVjpError(f"PyTorch cannot differentiate it twice: {error}") from error


def _gradients(function: TensorFunction, count: int, *tensors: Any) -> list[Any]:
    """`tensors` has the `count` inputs of the function, and then the gradients of its outputs."""
    import torch

    inputs, found = tensors[:count], {}
    wanted = [t for t in inputs if t.requires_grad]
    pairs = zip(function(*[t.clone() for t in inputs]), tensors[count:])
    if seeded := [(y, g) for y, g in pairs if y.requires_grad]:
        roots, seeds = zip(*seeded)
        grads = torch.autograd.grad(roots, wanted, seeds, create_graph=True, materialize_grads=True)
        found = dict(zip(map(id, wanted), grads))
    return [found.get(id(t), torch.zeros_like(t)) for t in inputs]


def in_pytorch(
    target: Any, name: str, outputs: int, call: tuple[Any, Any], refusal: Exception | None = None
) -> tuple[Value, ...]:
    """A node that calls `target` with tensors for the values in `call`, its (args, kwargs). A
    module's parameters become the graph's. `refusal` is what the target raised on values."""
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only

    values = [it for it in tree_leaves(call) if isinstance(it, Value)]
    weights, buffers = _state(target, values) if is_module(target) else ({}, {})

    def function(*tensors: Any) -> Sequence[Any]:
        given = iter(tensors)
        args, kwargs = tree_map_only(Value, lambda _: next(given), call)
        try:
            if is_module(target):
                dtype = next((t.dtype for t in tensors if t.is_floating_point()), None)
                state = dict(zip(weights, given))
                for key, t in buffers.items():
                    state[key] = t.to(dtype if t.is_floating_point() else t.dtype, copy=True)
                returned = torch.func.functional_call(target, state, args, kwargs)
            else:
                returned = target(*args, **kwargs)
            results = tree_leaves(returned)
            if not all(isinstance(it, torch.Tensor) for it in results):
                raise TypeError(f"given tensors, it must return tensors, and not {returned!r}")
        except Exception as error:
            if refusal is not None:
                error.add_note(f"(It ran on tensors, because on values it raised: {refusal})")
            raise
        return results

    operands = [*values, *weights.values()]
    tracked = [any(getattr(it, "requires_grad", False) for it in reachable([x])) for x in operands]
    node = TorchNode(name, function, tracked, outputs)
    return outputs_of(apply(CustomOp(node, outputs), *operands))


def _state(module: Any, values: list[Value]) -> tuple[dict[str, Parameter], dict[str, Any]]:
    """Copies of the weights that train, in the dtype of the inputs, and the tensors that do not."""
    declared = [it.dtype for it in reachable(values) if isinstance(it, Input)]
    dtype = next((it.name for it in declared if it is not None and is_float(it)), None)
    weights, others = {}, dict(module.named_buffers())
    for key, t in module.named_parameters():
        if t.requires_grad:
            array = as_array(t, key)
            weights[key] = Parameter(array.astype(dtype or array.dtype), key)
        else:
            others[key] = t
    return weights, others
