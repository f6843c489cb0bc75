"""Traces a run of Dynamo's nodes, and finds the plan for each call of it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._C import _functorch
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from graph.engines.watch import Watcher
from graph.torch.backend.autograd_node import Compiled
from graph.torch.backend.fx_graphs import TracedInterpreter, example_of, is_wrapped_number
from graph.torch.backend.options import Options, Untraceable
from graph.torch.backend.results import Results, describe_results
from graph.torch.errors import Refused, ValueDependent
from graph.torch.tensors.dtypes import backend_problem
from graph.torch.trace.leaves import memory_orders, numbers_of
from graph.torch.trace.modules import Modules
from graph.torch.trace.nesting import flatten
from graph.torch.trace.symbols import SYMBOLIC
from graph.torch.trace.tracing import Trace, trace

_MAX_PLANS, _MAX_TRACES = 32, 16
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


class Partition(NamedTuple):
    """Nodes that run in turn, the earlier ones that they read, and those that are read later."""

    module: fx.GraphModule
    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]


class _Traced(NamedTuple):
    trace: Trace
    results: Results
    assumed: Any


class _Latest(NamedTuple):
    """What the last call was like, and what ran it."""

    check: Callable[..., bool]
    numbers: Any
    version: int
    compiled: Any


class Region:
    """`run` takes the values of the partition's inputs, and returns those of its outputs. If it
    cannot be traced, `divide` gives the function that runs in its place."""

    def __init__(
        self,
        partition: Partition,
        options: Options,
        divide: Callable[[Untraceable], Callable[..., Any]],
    ) -> None:
        self._partition, self._options, self._divide = partition, options, divide
        examples = [None if is_wrapped_number(it) else example_of(it) for it in partition.inputs]
        self._tensors = [at for at, it in enumerate(examples) if isinstance(it, torch.Tensor)]
        self._numbers = [at for at in range(len(examples)) if at not in self._tensors]
        self._as_floats = [
            at for at in self._numbers if _acts_as_float(partition.inputs[at], partition)
        ]
        self._settings = Watcher(options.engine.settings)
        self._traces: list[_Traced] = []
        self._plans: dict[Any, list[Compiled]] = {}
        self._latest = _Latest(lambda *_: False, None, 0, None)
        self._divided: Callable[..., Any] | None = None

    def run(self, *args: Any) -> Sequence[Any]:
        if forward_ad._current_level >= 0:  # a plan would drop the tangents of its inputs
            return self._in_pytorch("it runs under forward-mode differentiation", args)
        if self._divided is not None:
            return self._divided(*args)
        tensors: Sequence[Any] = args
        numbers = []
        if self._numbers:
            tensors = [args[at] for at in self._tensors]
            numbers = [_unwrapped(args[at]) for at in self._numbers]
        # Plans take bare addresses, so they do not rest on Dynamo's guards, some of which it skips.
        check, known, version, compiled = self._latest
        if not (check(*tensors) and numbers == known and version == self._settings.version):
            version = self._settings.version
            try:
                compiled = self._find(args, tensors)
            except Untraceable as failure:
                self._divided = self._divide(failure)
            if self._divided is not None:
                return self._divided(*args)
            guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._latest = _Latest(guards.check, numbers, version, compiled)
        if compiled.written and compiled.writes_shared_memory(tensors):
            return self._in_pytorch("it writes to an input that shares memory with another", args)
        return compiled.run(tensors)

    def _in_pytorch(self, reason: str, args: Sequence[Any]) -> Sequence[Any]:
        """For this call only."""
        return self._divide(Untraceable(None, reason))(*args)

    def _find(self, args: Sequence[Any], tensors: Sequence[torch.Tensor]) -> Compiled:
        leaves = [_unwrapped(it) if at in self._numbers else it for at, it in enumerate(args)]
        for at in self._as_floats:
            leaves[at] = float(leaves[at])
        if not all(isinstance(leaves[at], int | float) for at in self._numbers):
            raise Untraceable(None, "it takes an object that is neither a tensor nor a number")
        key = (
            *[
                (
                    t.shape,
                    t.stride(),
                    t.dtype,
                    t.requires_grad,
                    torch._C._dispatch_keys(t).raw_repr(),
                )
                for t in tensors
            ],
            *[isinstance(leaves[at], float) or repr(leaves[at]) for at in self._numbers],
            *_modes(),
            self._settings.version,
        )
        numbers, plans = numbers_of(leaves), self._plans.pop(key, [])
        try:
            for compiled in plans:
                if compiled.holds_for(numbers):
                    return compiled.with_numbers(numbers)
            traced, results, _ = self._trace_for(leaves)
            compiled = Compiled(traced, results, tensors, numbers, self._options)
            plans = [compiled, *plans[: _MAX_TRACES - 1]]
            return compiled
        finally:
            self._plans[key] = plans  # the least recently used comes first
            for old in [*self._plans][:-_MAX_PLANS]:
                self._plans.pop(old, None)

    def _trace_for(self, leaves: list[Any]) -> _Traced:
        tensors = [leaves[at] for at in self._tensors]
        for at, t in zip(self._tensors, tensors):
            if problem := backend_problem(t):
                raise Refused(f"the input {self._partition.inputs[at].name} {problem}")
        nesting = flatten((leaves, {}), lambda it: isinstance(it, torch.Tensor | int | float))[1]
        assumed = memory_orders(tensors), _modes()
        for it in self._traces:
            if it.assumed == assumed and it.trace.accepts(nesting, leaves):
                return it
        module, nodes, inputs, outputs = self._partition
        modules, described = Modules(), []
        interpreter = TracedInterpreter(module, modules)

        def function(*fakes: Any) -> Any:
            given = [fakes[at] for at in self._tensors]
            with torch._C.DisableTorchFunction():
                values, histories = dict(zip(inputs, fakes)), [t.grad_fn for t in given]
            depth = _functorch.get_dynamic_layer_stack_depth()
            try:
                interpreter.evaluate(nodes, values)
            finally:  # a transform of torch.func that fails is never left by its own node
                _functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
            described.append(describe_results([values[it] for it in outputs], given, histories))
            return described[-1].take_returned()

        static = [at for at in self._tensors if not _varies(example_of(inputs[at]))]
        try:
            found = _Traced(
                trace(function, nesting, leaves, static, modules), described[-1], assumed
            )
        except ValueDependent:
            raise Untraceable(
                interpreter.running, "a shape depends on what a tensor holds"
            ) from None
        except Exception as error:  # Dynamo has run these nodes, so PyTorch can
            raise Untraceable(interpreter.running, str(error)) from error
        self._traces = [found, *self._traces[: _MAX_TRACES - 1]]
        return found


def _unwrapped(number: Any) -> Any:
    return number.item() if isinstance(number, torch.Tensor) else number


def _modes() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()


def _varies(example: torch.Tensor) -> bool:
    return any(isinstance(size, SYMBOLIC) for size in example.shape)


def _acts_as_float(number: fx.Node, partition: Partition) -> bool:
    """Whether only arithmetic with tensors of floats reads it, so it may as well be a float."""

    def with_floats(node: fx.Node) -> bool:
        operands = [example_of(it) for it in node.all_input_nodes]
        floats = any(isinstance(it, torch.Tensor) and it.is_floating_point() for it in operands)
        return floats and node.target in _ARITHMETIC

    readers = [node for node in partition.nodes if node in number.users]
    return bool(readers) and number not in partition.outputs and all(map(with_floats, readers))
