"""Runs a user's Node as an op: tensors go in as arrays, and results are checked and copied."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from arena import Block
from graph.core.context import Context
from graph.core.node import Node
from graph.core.op import Op, float_type
from graph.core.saver import Saver
from graph.engines.arrays import check_shape, held_as
from graph.engines.base import Engine
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor


class CustomOp(Op):
    numbers = True

    def __init__(self, node: Node) -> None:
        self.node, self.name = node, node.name

    def infer(self, *operands: Any) -> None:
        return None

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        saver, inputs = ctx.saver, ctx.inputs
        if self.node.needs_inputs:
            for position, operand in enumerate(operands):
                saver.save_input(position, operand)
        run = partial(self._forward, saver, saver.enabled, ctx.first_run)
        keeps = saver.enabled and not self.node.needs_inputs
        return ctx.engine.call(run, operands, lambda: [self._spec(inputs)], ctx.label, keeps)[0]

    def backward(self, ctx: Context, grad: Tensor) -> list[Tensor | None]:
        kept = ctx.saver.inputs
        operands = [kept.get(position) for position in range(len(ctx.inputs))]
        wanted = {i: spec for i, spec in enumerate(ctx.inputs) if ctx.needs[i]}
        run = partial(self._backward, ctx.saver, wanted)
        grads = dict(
            zip(
                wanted,
                ctx.engine.call(run, (grad, *operands), lambda: [*wanted.values()], ctx.label),
            )
        )
        return [grads.get(position) for position in range(len(operands))]

    def _spec(self, inputs: list[Any]) -> Spec:
        answer = self.node.infer(*inputs)
        try:
            shape, dtype = tuple(int(n) for n in answer[0]), answer[1]
        except (TypeError, IndexError, ValueError):
            raise GraphError(f"infer must return (shape, dtype), not {answer!r}") from None
        check_shape(shape, "the result of infer")
        return Spec(shape, held_as(dtype, "the result of infer"))

    def _forward(
        self, saver: Saver, saves: bool, first_run: bool, engine: Engine, *operands: Any
    ) -> list[Tensor]:
        saver.enabled = saves
        self.node.set_saver(saver)  # another graph or step may share the node
        result = self.node.forward(*[_read_only(engine, operand) for operand in operands])
        _check_not_freed(operands)
        if result is None or isinstance(result, tuple):
            raise GraphError(f"forward must return one array, not {type(result).__name__}")
        array = engine.memory.as_array(result, "the result of forward")
        weak = array.dtype.kind == "f" and not hasattr(result, "dtype")  # Python floats
        dtype = float_type(*operands) if weak else held_as(array.dtype)
        output = engine.memory.upload(array, dtype, saver.label)
        if first_run:
            saver.release()
        return [output]

    def _backward(
        self, saver: Saver, wanted: dict[int, Spec], engine: Engine, grad: Tensor, *operands: Any
    ) -> list[Tensor]:
        self.node.set_saver(saver)
        grads = self.node.backward(*[_read_only(engine, item) for item in (grad, *operands)])
        _check_not_freed((grad, *operands))
        if not isinstance(grads, tuple | list):
            grads = (grads,)
        if len(grads) != len(operands):
            raise GraphError(
                f"backward returned {len(grads)} gradients for {len(operands)} inputs: "
                "return one, or None, for each"
            )
        results = []
        for position, (shape, dtype) in wanted.items():
            what = f"the gradient for input {position}"
            if grads[position] is None:
                array = np.broadcast_to(np.zeros((), dtype), shape)
            else:
                array = engine.memory.as_array(grads[position], what)
            if array.shape != shape:
                raise GraphError(f"{what} has shape {array.shape}, but that input has {shape}")
            results.append(engine.memory.upload(array, dtype, saver.label))
        saver.release()
        return results


def _check_not_freed(operands: tuple[Any, ...]) -> None:
    """Later kernels would read a block that had been issued again."""
    buffers = [operand.buffer for operand in operands if isinstance(operand, Tensor)]
    if any(isinstance(buffer, Block) and buffer.freed for buffer in buffers):
        raise GraphError("it freed an array that it was given: the graph frees those itself")


def _read_only(engine: Engine, operand: Any) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    array = engine.memory.view(operand)
    if isinstance(array, np.ndarray):  # CuPy has no such flag
        array.flags.writeable = False
    return array
