"""Linear and bilinear layers."""

from __future__ import annotations

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.engines.dtypes import is_float
from graph.torch.errors import Unsupported
from graph.torch.ir.schemas import aten
from graph.torch.lower.table import rule


def require_floats(x: Operand) -> None:
    """Our layers compute in floats, which would round the integers that some of PyTorch's take."""
    if not is_float(x.dtype):
        raise Unsupported("its rule takes floats")


@rule(aten.linear)
def linear(x: Operand, weight: Operand, bias: Operand | None) -> Value:
    require_floats(x)
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return ops.linear(x, weight, bias)
    y = ops.linear(x, weight) if weight.ndim == 2 else x @ weight
    return y if bias is None else y + bias


@rule(aten.bilinear)
def bilinear(x: Operand, input2: Operand, weight: Operand, bias: Operand | None) -> Value:
    require_floats(x)
    outputs, left, right = weight.shape
    halfway = ops.linear(input2, weight.reshape(outputs * left, right))
    y = (halfway.reshape(*x.shape[:-1], outputs, left) * x[..., None, :]).sum(-1)
    return y if bias is None else y + bias
