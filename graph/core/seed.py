"""The seed of a backward pass: the gradient of the first output, from which it starts."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT32, is_float
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor

_ONE = np.ones((), FLOAT32)


def first_spec(outputs: Sequence[Tensor]) -> Spec | None:
    return outputs[0].spec if outputs else None


def check_seed(output: Spec | None, given: bool) -> Spec:
    """Checks that backward can start from the first output, with a given seed or else with 1."""
    if output is None:
        raise GraphError("this graph has only updates, and backward starts from an output")
    if not is_float(output.dtype):
        raise GraphError(f"the first output is {output.dtype}, and only floats have gradients")
    if not given and prod(output.shape) != 1:
        raise GraphError(
            f"the first output has shape {output.shape}: reduce it to a scalar loss, "
            "or give backward a gradient of that shape"
        )
    return output


def as_seed(engine: Engine, grad: Any, output: Spec) -> Any:
    """What was given to backward, as an array in the shape of the first output."""
    if grad is None:
        return _ONE.reshape(output.shape)
    array = engine.memory.as_array(grad, "the gradient given to backward")
    if array.shape != output.shape and not array.size == 1 == np.prod(output.shape):
        raise GraphError(
            f"the gradient given to backward has shape {array.shape}, "
            f"but the first output has {output.shape}"
        )
    return array.reshape(output.shape)
