"""A node that runs a function of PyTorch's tensors, and gets its gradient from autograd."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from graph.core.autodiff import BuildsGradients
from graph.core.context import Context
from graph.core.leaves import apply, outputs_of
from graph.core.op import Op
from graph.core.saver import Saver
from graph.core.value import Value
from graph.engines.base import Engine
from graph.engines.errors import GraphError
from graph.engines.gpu.queued import QueuedEngine
from graph.engines.memory import address
from graph.engines.tensor import Spec, Tensor
from graph.torch.ir.program import Var
from graph.torch.tensors.arrays import tensor_of, values_of
from graph.torch.tensors.devices import (
    forked_generators,
    make_pytorch_wait,
    torch_device,
    wait_for_pytorch,
)
from graph.torch.tensors.dtypes import held_as, torch_dtype

Function = Callable[..., Sequence[torch.Tensor | None]]


class InPyTorch(BuildsGradients):
    """`function` takes a tensor for each of `operands`, and gives one for each of `results`, or
    None for zeros. Its arguments are the graph's own memory, which it must not write or keep.

    All that a call leaves for its backward is in the node's saver, so calls may overlap.
    """

    narrow = True

    def __init__(
        self,
        name: str,
        function: Function,
        operands: Sequence[Var],
        results: Sequence[Var],
        random: bool = False,
    ) -> None:
        self.name, self._function, self._source = name, function, self
        self._operands, self._results = [*map(_bare, operands)], [*map(_bare, results)]
        self.outputs, self.random, self.draws = len(results), random, random
        self.differentiable = any(it.requires_grad for it in results)

    @property
    def random_source(self) -> Op:
        return self._source

    def has_gradient(self, position: int) -> bool:
        return self._operands[position].requires_grad

    def infer(self, *operands: Tensor) -> list[Spec]:
        return specs_of(self._results)

    def forward(self, ctx: Context, *operands: Tensor) -> Any:
        wanted = self._wanted(ctx)
        run = partial(self._forward, ctx.saver, wanted, ctx.stream)
        given = ctx.key if self.random else None, *map(ctx.contiguous, operands)
        results = ctx.engine.call(run, given, self.infer, ctx.label, bool(wanted))
        return results[0] if self.outputs == 1 else tuple(results)

    def backward(self, ctx: Context, grad: Any) -> list[Tensor | None]:
        wanted = self._wanted(ctx)
        grads = self._tracked([grad] if self.outputs == 1 else grad)
        if not (wanted and grads):
            return []
        variables = [self._operands[position] for position in wanted]
        run = partial(self._backward, ctx.saver, variables, [*grads], ctx.stream)
        given = ctx.key if self.random else None, *map(ctx.contiguous, grads.values())
        results = ctx.engine.call(run, given, partial(specs_of, variables), ctx.label)
        return [*map(dict(zip(wanted, results)).get, range(len(self._operands)))]

    def gradients(
        self, node: Value, upstream: list[Value | None], wanted: list[int]
    ) -> list[Value | None]:
        if not (grads := self._tracked(upstream)):
            return [None] * len(wanted)
        op = InPyTorch(
            f"{self.name}_grad",
            partial(_vjp, self._function, wanted, [*grads]),
            [*self._operands, *[self._results[position] for position in grads]],
            [self._operands[position] for position in wanted],
            self.random,
        )
        op._source = self._source
        return [*outputs_of(apply(op, *node.inputs, *grads.values()))]

    def _wanted(self, ctx: Context) -> list[int]:
        return [at for at, needed in enumerate(ctx.needs) if needed and self.has_gradient(at)]

    def _tracked(self, grads: Sequence[Any]) -> dict[int, Any]:
        pairs = enumerate(zip(grads, self._results))
        return {at: grad for at, (grad, var) in pairs if grad is not None and var.requires_grad}

    def _forward(
        self, saver: Saver, wanted: list[int], stream: int, engine: Engine, key: Any, *operands: Any
    ) -> list[Tensor]:
        with plain_pytorch(bool(wanted)), _seeded(engine, key, stream):
            tensors = [borrow(engine, t).to(var.dtype) for t, var in zip(operands, self._operands)]
            leaves = [tensors[position].requires_grad_() for position in wanted]
            outputs = self._function(*tensors)
        saver.enabled = bool(wanted)
        saver.save((leaves, outputs), *operands)
        return upload(engine, outputs, self._results, saver.label)

    def _backward(
        self,
        saver: Saver,
        variables: list[Var],
        reached: list[int],
        stream: int,
        engine: Engine,
        key: Any,
        *grads: Tensor,
    ) -> list[Tensor]:
        leaves, outputs = saver.saved[0]
        with plain_pytorch(False), _seeded(engine, key, ~stream):
            seeds = [borrow(engine, grad).clone() for grad in grads]  # a backward may write them
            roots, seeds = _roots([outputs[position] for position in reached], seeds)
            # autograd.grad would skip the nodes that raise for a derivative that does not exist.
            torch.autograd.backward(roots, seeds, retain_graph=True)
        found = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        saver.release()
        return upload(engine, found, variables, saver.label)


def with_numbers(function: Callable[..., Any], items: Sequence[Any]) -> Callable[..., Any]:
    """`function` takes the items, which are variables and plain numbers. The result takes a tensor
    for each variable, and passes on as a float one that stands for a float."""
    items = [_bare(it) if isinstance(it, Var) else it for it in items]

    def call(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        return function(*[value(it, given) if isinstance(it, Var) else it for it in items])

    def value(var: Var, given: Iterator[torch.Tensor]) -> Any:
        return next(given).item() if var.is_number else next(given)

    return call


def specs_of(variables: Sequence[Var]) -> list[Spec]:
    return [Spec(it.shape, held_as(it.dtype)) for it in variables]


def borrow(engine: Engine, t: Tensor) -> torch.Tensor:
    """A tensor of PyTorch's over the memory of a contiguous one of ours."""
    if not isinstance(engine, QueuedEngine):
        array = engine.memory.view(t)
        return tensor_of(array.reshape(-1) if array.size > 1 else array.copy()).view(t.shape)
    # After a bad index the memory holds garbage, on which a kernel of PyTorch's may kill the GPU.
    engine.status.raise_fault()
    make_pytorch_wait(engine.memory.device)
    device = torch_device(engine.memory.device)
    storage: Any = torch._C._construct_storage_from_data_pointer(address(t), device, t.nbytes)
    storage.owner = t.buffer  # PyTorch keeps this object for as long as it uses the memory
    return torch.empty(0, dtype=torch_dtype(t.dtype), device=device).set_(storage, 0, t.shape)


def upload(
    engine: Engine, tensors: Sequence[torch.Tensor | None], variables: Sequence[Var], label: str
) -> list[Tensor]:
    if len(tensors) != len(variables):
        raise GraphError(f"it gave {len(tensors)} tensors, but {len(variables)} when it was traced")
    arrays, specs, memory = [], specs_of(variables), engine.memory
    for t, (shape, _) in zip(tensors, specs):
        t = torch.zeros(()).expand(shape) if t is None else t
        if t.shape != shape:
            raise GraphError(
                f"it gave the shape {tuple(t.shape)}, but {shape} when it was traced, and a "
                "compiled step cannot have shapes that depend on values: pad the result"
            )
        arrays.append(values_of(t.to_dense()))
    wait_for_pytorch(memory.device)
    try:
        return [memory.upload(array, spec.dtype, label) for array, spec in zip(arrays, specs)]
    finally:
        make_pytorch_wait(memory.device)


@contextmanager
def plain_pytorch(tracks: bool) -> Iterator[None]:
    """Whatever mode the graph's caller is in, autograd records if and only if `tracks`. A backward
    stays on this thread, where for a GPU it would be handed to another and back."""
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(tracks),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


@contextmanager
def _seeded(engine: Engine, key: Tensor | None, stream: int) -> Iterator[None]:
    """PyTorch's draws follow from the step's key, so that they are the same when run again."""
    if key is None:
        yield
        return
    seed = hash((*engine.memory.download(key).tolist(), stream))
    with forked_generators([torch_device(engine.memory.device)]) as generators:
        for generator in generators:
            generator.manual_seed(seed)
        yield


def _vjp(
    function: Function, wanted: list[int], reached: list[int], *given: torch.Tensor
) -> Sequence[torch.Tensor | None]:
    """`given` has the function's operands, and then the gradients of the `reached` results."""
    tensors, seeds = given[: -len(reached)], given[-len(reached) :]
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        leaves = [tensors[position].requires_grad_() for position in wanted]
        outputs = function(*tensors)
        roots, grads = _roots([outputs[at] for at in reached], [it.clone() for it in seeds])
    if not roots:
        return [None] * len(wanted)
    return torch.autograd.grad(roots, leaves, grads, create_graph=create_graph, allow_unused=True)


def _roots(outputs: list[Any], seeds: list[torch.Tensor]) -> tuple[list[Any], list[torch.Tensor]]:
    tracked = [at for at, t in enumerate(outputs) if t is not None and t.requires_grad]
    return [outputs[at] for at in tracked], [seeds[at] for at in tracked]


def _bare(var: Var) -> Var:
    """Without the program that it belongs to, which a graph should not keep alive."""
    return Var(var.shape, var.dtype, var.requires_grad, is_number=var.is_number)
