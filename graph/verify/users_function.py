"""Applies a user's node class, function or PyTorch code to values."""

from __future__ import annotations

from typing import Any

from graph.core.context import Context
from graph.core.custom import CustomOp
from graph.core.leaves import apply, outputs_of
from graph.core.node import Node
from graph.core.schedule import reachable
from graph.core.value import Value
from graph.engines.arrays import held_as
from graph.engines.errors import GraphError
from graph.verify.torch_subject import (
    in_pytorch,
    is_autograd_function,
    is_module,
    loaded_torch,
    refusing_autograd_functions,
)


def has_infer(node: Node) -> bool:
    return getattr(node.infer, "__func__", None) is not Node.infer


class _InferChecked(CustomOp):
    """Only a compiled step reads a node's `infer`. This compares it with each result."""

    def forward(self, ctx: Context, *operands: Any) -> Any:
        results = super().forward(ctx, *operands)
        answer = self.node.infer(*ctx.inputs)
        answers = answer if self.outputs > 1 else [answer]
        promised = [f"{tuple(map(int, shape))} {held_as(dtype)}" for shape, dtype in answers]
        if promised != (gave := [f"{shape} {dtype}" for shape, dtype in ctx.specs]):
            raise GraphError(
                f"forward gave {', '.join(gave)}, but infer promised {', '.join(promised)}"
            )
        return results


class UsersFunction:
    """The `function` of each record that is not a built-in op's."""

    def __init__(self, target: Any, name: str, outputs: int = 1) -> None:
        self.target, self._name, self._outputs = target, name, outputs

    def __call__(self, *args: Any, **kwargs: Any) -> Value | tuple[Value, ...]:
        returned = self._apply(args, kwargs)
        results = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        if not results or not all(isinstance(it, Value) for it in results):
            raise TypeError(f"given values, it must return values, and not {returned!r}")
        if self._outputs not in (1, len(results)):
            raise ValueError(f"it returned {len(results)} values, but has outputs={self._outputs}")
        for value in reachable(results):
            if type(op := value.op) is CustomOp and has_infer(op.node):
                value.op = _InferChecked(op.node, op.outputs)
        return results if len(results) > 1 else results[0]

    def _apply(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target, refusal = self.target, None
        if isinstance(target, type) and issubclass(target, Node):
            return outputs_of(apply(CustomOp(target(**kwargs), self._outputs), *args))
        if is_autograd_function(target):
            target = target.apply
        elif not is_module(target):
            try:
                with refusing_autograd_functions():
                    return target(*args, **kwargs)
            except (TypeError, AttributeError) as error:  # as PyTorch code raises for a value
                if not loaded_torch():
                    raise
                refusal = error
        return in_pytorch(target, self._name, self._outputs, (args, kwargs), refusal)
