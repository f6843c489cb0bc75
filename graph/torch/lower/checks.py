"""Conditions that a program checks as it runs, such as the arguments of a distribution."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graph import ops
from graph.core.context import Context
from graph.core.leaves import apply
from graph.core.op import Op
from graph.core.value import Value
from graph.engines.dtypes import INT64
from graph.engines.errors import BadIndexError
from graph.engines.tensor import Spec, Tensor
from graph.torch.lower.pass_through import PassThrough


class _Check(Op):
    """Fails if any element of its operand is true. A kernel can fail only by a bad index, so this
    uses the elements as indices into a table of length one."""

    name = "check"
    differentiable = False

    def infer(self, faults: Tensor) -> Spec:
        return Spec((1, faults.size, 1), INT64)

    def forward(self, ctx: Context, faults: Tensor) -> Tensor:
        indices, out = ctx.reshape(ctx.cast(faults, INT64), ctx.spec.shape), ctx.output()
        ctx.launch("gather", (out,), (indices, indices.narrow(1, 0, 1)), ())
        return out


class Checks:
    """A check that fails stops the step before it has changed anything."""

    def __init__(self) -> None:
        self._values: list[Value] = []
        self._errors: list[Callable[[], Exception]] = []

    def __len__(self) -> int:
        return len(self._values)

    def add(self, condition: Any, error: Callable[[], Exception]) -> None:
        """`condition` is an operand that must be true in every element."""
        if condition.size:
            value = apply(_Check(), ops.logical_not(condition))
            value.name = f"check {len(self)}"
            self._values.append(value)
            self._errors.append(error)

    def forget_since(self, count: int) -> list[Value]:
        forgotten = self._values[count:]
        del self._values[count:], self._errors[count:]
        return forgotten

    def attach(self, outputs: Sequence[Value]) -> list[Value]:
        """The outputs, such that a graph of them runs the checks."""
        if not self._values:
            return [*outputs]
        first = [apply(PassThrough("checked"), it, *self._values) for it in outputs[:1]]
        return [*first, *outputs[1:]]

    def explain(self, error: BaseException) -> BaseException:
        """The error of the check that failed, or else this one."""
        if isinstance(error, BadIndexError):
            for value, make in zip(self._values, self._errors):
                if str(error).startswith(f"{value.name}#"):
                    return make()
        return error
