"""compile_step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from graph.builder import Builder
from graph.torch.dtypes import HELD_AS
from graph.torch.lowering import Lowering
from graph.torch.nesting import flatten
from graph.torch.tracing import numbers_of, trace


def compile_step(fn: Callable[..., Any], *, fallback: str = "warn") -> Callable[..., Any]:
    def step(*args: Any, **kwargs: Any) -> Any:
        leaves, nesting = flatten((args, kwargs))
        traced, numbers = trace(fn, nesting, leaves), numbers_of(leaves)
        program, floats = traced.specialise(numbers), traced.floats(numbers)
        builder, lowering = Builder(), Lowering(fallback)
        inputs = [builder.input(f"{i}", HELD_AS[it.dtype]) for i, it in enumerate(program.inputs)]
        graph = builder.build(*lowering.lower(program, inputs, floats))
        tensors = [it for it in leaves if isinstance(it, torch.Tensor)]
        tensors += [*traced.captured, *(traced.carried() or ())]
        arrays = [*[t.numpy(force=True) for t in tensors], *map(np.array, floats)]
        try:
            results = graph.forward(**{it.name: array for it, array in zip(inputs, arrays)})
        except Exception as error:
            raise lowering.checks.explain(error) from None
        results = results if isinstance(results, tuple) else (results,)
        outputs = [torch.from_numpy(it).to(var.dtype) for it, var in zip(results, program.outputs)]
        for position, value in zip(traced.written[::-1], outputs[::-1]):
            tensors[position].detach().copy_(value)
        return traced.finish(outputs, numbers)

    return step
