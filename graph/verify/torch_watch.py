"""Watches one call of a function for arithmetic in PyTorch, and for Triton's launches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# With the views, these are the ATen ops that only make, move or cast numbers.
_MOVES = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "fill_", "zero_", "set_"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
    *("_to_copy", "copy_", "clone", "_unsafe_view", "cat", "stack", "constant_pad_nd"),
    *("index", "index_select", "index_put_"),
}


def _floats(items: Any) -> list[Any]:
    tensors = [getattr(it, "base", it) for it in tree_leaves(items)]  # Triton's TensorDescriptor
    return [t for t in tensors if isinstance(t, torch.Tensor) and t.is_floating_point()]


def _address(tensor: Any) -> int:
    """That of its storage. It is 0 for a sparse tensor, which has none, and for an empty one."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _only_moves(op: Any) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket.__name__ in _MOVES


class TorchWatch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches = 0
        self.facts: dict[str, Any] = {}
        """What the launches tell of where they ran."""
        self.fallbacks: set[str] = set()
        self._dtypes: set[Any] = set()
        # The operands of kernels, and copies of them. They are held, so no address is used again.
        self._reached: dict[int, Any] = {}

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Autograd splits a composite op into its parts, but under inference_mode it arrives whole.
        if func.namespace == "aten" and not _only_moves(func):
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        read, written = _floats((args, kwargs)), _floats(result)
        # An op may write to its operands and return nothing, as `_foreach_mul_` does.
        writes = written or (result is None and func._schema.is_mutable)
        if read and writes and not _only_moves(func):
            self.fallbacks.add(f"{func.overloadpacket.__name__} ran in PyTorch")
        if any(_address(t) in self._reached for t in read):
            self._reach(written)
        return result

    def _reach(self, tensors: Iterable[Any]) -> None:
        self._reached.update({address: t for t in tensors if (address := _address(t))})

    def _launched(self, operands: Any, **facts: Any) -> None:
        self.launches += 1
        self.facts |= facts
        self._dtypes |= {t.dtype for t in _floats(operands)}
        self._reach(_floats(operands))

    @contextmanager
    def with_triton(self) -> Iterator[None]:
        """Triton's own launch hook gives neither the target nor the operands, and its interpreter
        calls no global hook. So the method that each kind of launch goes through is wrapped."""
        from triton.compiler import CompiledKernel
        from triton.runtime.interpreter import GridExecutor

        describe, interpret = CompiledKernel.launch_metadata, GridExecutor.__call__

        def compiled(kernel: Any, grid: Any, stream: Any, *args: Any) -> Any:
            target = kernel.metadata.target
            if target.backend == "cuda":
                self._launched(args, engine="triton", isa=f"sm_{target.arch}")
            else:
                self._launched(args, engine="triton", isa=str(target.arch))
                self.fallbacks.add(f"{kernel.name} was compiled for {target.backend}, not cuda")
            return describe(kernel, grid, stream, *args)

        def interpreted(executor: Any, *args: Any, **kwargs: Any) -> Any:
            self._launched((args, kwargs), engine="triton", interpreted=True)
            return interpret(executor, *args, **kwargs)

        with (
            patch.object(CompiledKernel, "launch_metadata", compiled),
            patch.object(GridExecutor, "__call__", interpreted),
            self,
        ):
            yield

    def trace_to_kernels(self, outputs: dict[str, Any]) -> None:
        """Notes each of the call's float outputs that was not the work of a Triton kernel."""
        found = self.fallbacks
        for name, output in outputs.items():
            is_tensor = isinstance(output, torch.Tensor)
            if is_tensor and not output.numel():
                continue
            if not is_tensor or _address(output) not in self._reached:
                found.add(f"{name} came from no Triton kernel")
            elif output.dtype not in self._dtypes:
                found.add(f"{name} is {output.dtype}, but no kernel had an operand of that dtype")
