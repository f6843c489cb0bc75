"""The ops that the recorder and the rewrites themselves emit."""

from __future__ import annotations

from collections.abc import Callable

from graph import ops
from graph.core.context import Context
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.value import Value
from graph.engines.tensor import Spec, Tensor
from graph.ops.rotary import RotateHalves
from graph.torch.ir.program import CHECK, OVERWRITE
from graph.torch.ir.schemas import aten
from graph.torch.lower.lowering import Lowering
from graph.torch.lower.pass_through import PassThrough
from graph.torch.lower.table import rule
from graph.torch.rewrites.rotary import ROTATE_HALVES


class _Overwrite(PassThrough):
    """Its second operand, whose gradient goes to the first."""

    def infer(self, x: Tensor, *others: Tensor) -> Spec:
        return others[0].spec

    def forward(self, ctx: Context, x: Tensor, *others: Tensor) -> Tensor:
        return others[0]


@rule(OVERWRITE)
def overwrite(x: Operand, value: Operand) -> Value:
    return apply(_Overwrite("overwrite"), x, ops.stop_gradient(value))


@rule(aten.detach)
def detach(x: Operand) -> Value:
    return ops.stop_gradient(x)


@rule(CHECK)
def check(x: Operand, error: Callable[[], Exception], lowering: Lowering) -> list[Value]:
    lowering.checks.add(x, error)
    return []


@rule(ROTATE_HALVES)
def rotate_halves(x: Operand, tables: list[Operand]) -> Value:
    return apply(RotateHalves(), x, *tables)
