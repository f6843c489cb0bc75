"""Runs a user's Node as an op: tensors go in as arrays, and results are checked and copied."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from arena import Block
from graph.core.autodiff import BuildsGradients, GradientFor
from graph.core.context import Context
from graph.core.leaves import apply, outputs_of
from graph.core.node import Node
from graph.core.op import float_type
from graph.core.saver import Saver
from graph.core.value import Value
from graph.engines.arrays import check_shape, has_own_dtype, held_as
from graph.engines.base import Engine
from graph.engines.dtypes import is_float
from graph.engines.errors import GraphError, blame
from graph.engines.tensor import Spec, Tensor


class CustomOp(BuildsGradients):
    numbers = True
    narrow = True

    def __init__(self, node: Node, outputs: int = 1) -> None:
        self.node, self.name, self.outputs = node, node.name, outputs
        self.custom_nodes = [node]

    def infer(self, *operands: Any) -> None:
        return None

    def forward(self, ctx: Context, *operands: Any) -> Any:
        saver, inputs = ctx.saver, ctx.inputs
        if self.node.needs_inputs:
            for position, operand in enumerate(operands):
                saver.save_input(position, operand)
        run = partial(self._forward, saver, saver.enabled, ctx.first_run)
        keeps = saver.enabled and not self.node.needs_inputs
        results = ctx.engine.call(run, operands, lambda: self._specs(inputs), ctx.label, keeps)
        ctx.specs = [result.spec for result in results]
        return results[0] if self.outputs == 1 else tuple(results)

    def backward(self, ctx: Context, grad: Any) -> list[Tensor | None]:
        grads = [grad]
        if self.outputs > 1:  # a float output that no gradient reached has one of zeros
            grads = [
                ctx.full(*spec, 0.0) if it is None and is_float(spec.dtype) else it
                for it, spec in zip(grad, ctx.specs)
            ]
        kept = ctx.saver.inputs
        operands = [kept.get(position) for position in range(len(ctx.inputs))]
        wanted = {i: spec for i, spec in enumerate(ctx.inputs) if ctx.needs[i]}
        run = partial(self._backward, ctx.saver, wanted)
        results = ctx.engine.call(run, (*grads, *operands), lambda: [*wanted.values()], ctx.label)
        found = dict(zip(wanted, results))
        return [found.get(position) for position in range(len(operands))]

    def gradients(
        self, node: Value, upstream: list[Value | None], wanted: list[int]
    ) -> list[Value | None]:
        seeds = [
            apply(GradientFor("a gradient"), None, output, optional=(0,)) if grad is None else grad
            for grad, output in zip(upstream, outputs_of(node))
        ]
        try:
            grads = self.node.vjp(seeds[0] if self.outputs == 1 else tuple(seeds), *node.inputs)
            grads = _one_for_each(grads, len(node.inputs), "vjp")
            return [self._gradient(node, position, grads[position]) for position in wanted]
        except Exception as error:
            blame(error, node.name)
            raise

    def _gradient(self, node: Value, position: int, grad: Any) -> Value | None:
        what = f"the gradient that {node.name}'s vjp gave for input {position}"
        return None if grad is None else apply(GradientFor(what), grad, node.inputs[position])

    def _specs(self, inputs: list[Any]) -> list[Spec]:
        answer: Any = self.node.infer(*inputs)
        answers = [answer] if self.outputs == 1 else answer
        try:
            specs = [(tuple(int(n) for n in it[0]), it[1]) for it in answers]
        except (TypeError, IndexError, ValueError):
            specs = []
        if len(specs) != self.outputs:
            each = f" for each of {self.outputs} outputs" * (self.outputs > 1)
            raise GraphError(f"infer must return (shape, dtype){each}, not {answer!r}")
        for shape, _ in specs:
            check_shape(shape, "the result of infer")
        return [Spec(shape, held_as(dtype, "the result of infer")) for shape, dtype in specs]

    def _forward(
        self, saver: Saver, saves: bool, first_run: bool, engine: Engine, *operands: Any
    ) -> list[Tensor]:
        saver.enabled = saves
        self.node.set_saver(saver)  # another graph or step may share the node
        returned = self.node.forward(*[_read_only(engine, operand) for operand in operands])
        _check_not_freed(operands)
        outputs = []
        for result, what in self._results(returned):
            array = self._as_array(engine, result, what)
            weak = array.dtype.kind == "f" and not has_own_dtype(result)  # Python floats
            dtype = float_type(*operands) if weak else held_as(array.dtype)
            outputs.append(engine.memory.upload(array, dtype, saver.label))
        if first_run:
            saver.release()
        return outputs

    def _as_array(self, engine: Engine, returned: Any, what: str) -> Any:
        array = engine.memory.as_array(returned, what)
        if engine.device != "cpu" and isinstance(array, np.ndarray):
            engine.fallbacks.add(f"{self.name} ran on the host")
        return array

    def _results(self, returned: Any) -> list[tuple[Any, str]]:
        """Each thing that forward returned, and what an error would call it."""
        kind = type(returned).__name__
        if self.outputs == 1:
            if returned is None or isinstance(returned, tuple):
                hint = ": add it with outputs=n to return several" * (returned is not None)
                raise GraphError(f"forward must return one array, not {kind}{hint}")
            return [(returned, "the result of forward")]
        if not isinstance(returned, tuple | list) or len(returned) != self.outputs:
            given = f"{len(returned)}" if isinstance(returned, tuple | list) else f"one {kind}"
            raise GraphError(f"forward must return a tuple of {self.outputs} arrays, not {given}")
        return [(result, f"result {i} of forward") for i, result in enumerate(returned)]

    def _backward(
        self, saver: Saver, wanted: dict[int, Spec], engine: Engine, *given: Any
    ) -> list[Tensor]:
        """`given` holds a gradient for each output, and then the operands."""
        self.node.set_saver(saver)
        arrays = [_read_only(engine, item) for item in given]
        operands = arrays[self.outputs :]
        grad = arrays[0] if self.outputs == 1 else tuple(arrays[: self.outputs])
        grads = self.node.backward(grad, *operands)
        _check_not_freed(given)
        grads = _one_for_each(grads, len(operands), "backward")
        results = []
        for position, (shape, dtype) in wanted.items():
            what = f"the gradient for input {position}"
            if grads[position] is None:
                array = np.broadcast_to(np.zeros((), dtype), shape)
            else:
                array = self._as_array(engine, grads[position], what)
            if array.shape != shape:
                raise GraphError(f"{what} has shape {array.shape}, but that input has {shape}")
            results.append(engine.memory.upload(array, dtype, saver.label))
        saver.release()
        return results


def _one_for_each(returned: Any, inputs: int, method: str) -> Sequence[Any]:
    grads = returned if isinstance(returned, tuple | list) else (returned,)
    if len(grads) != inputs:
        raise GraphError(
            f"{method} returned {len(grads)} gradients for {inputs} inputs: "
            "return one, or None, for each"
        )
    return grads


def _check_not_freed(operands: tuple[Any, ...]) -> None:
    """Later kernels would read a block that had been issued again."""
    buffers = [operand.buffer for operand in operands if isinstance(operand, Tensor)]
    if any(isinstance(buffer, Block) and buffer.freed for buffer in buffers):
        raise GraphError("it freed an array that it was given: the graph frees those itself")


def _read_only(engine: Engine, operand: Any) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    array = engine.memory.view(operand)
    if isinstance(array, np.ndarray):  # a device's arrays have no such flag
        array.flags.writeable = False
    return array
