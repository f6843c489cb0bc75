"""Cuts a graph of Dynamo's into regions that we trace, and the nodes between them that Python runs.

Most graphs are one region. Python gets what a trace cannot hold: control flow, reads of a value,
changes of global state, and any node at which tracing fails.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.register_hook import register_hook_op
from torch._ops import OpOverloadPacket
from torch.fx.experimental.symbolic_shapes import free_symbols

from graph.torch.backend.fx_graphs import (
    Interpreter,
    calls,
    describe,
    example_of,
    is_wrapped_number,
    placeholders,
    returned,
)
from graph.torch.backend.options import Options, Untraceable
from graph.torch.backend.region import Partition, Region
from graph.torch.ir.program import tensors_in
from graph.torch.trace.symbols import SYMBOLIC

Values = dict[fx.Node, Any]
_NUMBERS = (*SYMBOLIC, int, float)


def compile_module(module: fx.GraphModule, options: Options) -> Callable[..., Any]:
    """A function with the module's arguments and results."""
    nodes, inputs, result = calls(module.graph), placeholders(module.graph), returned(module.graph)
    outputs: list[fx.Node] = []
    fx.node.map_arg(result, outputs.append)
    early = _numbers_known_early(inputs, nodes)
    nodes = [*early, *[node for node in nodes if node not in early]]
    partition = Partition(module, nodes, inputs, outputs)
    run = _compile(partition, options, early.keys() | _python_only(nodes))
    if isinstance(result, tuple) and [*result] == outputs:
        return run
    return lambda *args: fx.node.map_arg(result, dict(zip(outputs, run(*args))).__getitem__)


def _compile(partition: Partition, options: Options, in_python: set[fx.Node]) -> Callable[..., Any]:
    # A hook must see the whole gradient of its tensor, and a region sees only its own part.
    in_python |= {
        it
        for it in partition.nodes
        if it.target is register_hook_op and it.args[0] in partition.inputs
    }
    if in_python or any(node.op == "get_attr" for node in partition.outputs):
        return _Parts(partition, options, in_python)
    return Region(partition, options, partial(_split_at_failure, partition, options)).run


def _split_at_failure(
    partition: Partition, options: Options, failure: Untraceable
) -> Callable[..., Any]:
    """Leaves to PyTorch the node that could not be traced, or all of them if none is to blame."""
    nodes = next((it for it in _groups(partition.nodes) if failure.node in it), partition.nodes)
    computing = [node for node in nodes if _computes(node)]
    if computing:
        more = f" with the {len(computing) - 1} ops after it," * (len(computing) > 1)
        options.report_fallbacks({f"{describe(computing[0])}{more}": failure.reason})
    return _Parts(partition, options, set(nodes))


class _Parts:
    """Regions and Python's nodes, in turn."""

    def __init__(
        self, partition: Partition, options: Options, in_python: Collection[fx.Node]
    ) -> None:
        self._inputs, self._outputs = partition.inputs, partition.outputs
        self._interpreter = _PythonInterpreter(partition.module, options)
        self._parts: list[tuple[Callable[[Values], None], list[fx.Node]]] = []
        needed = set(partition.outputs)
        for is_python, run in reversed(_runs(partition.nodes, in_python)):
            made = set(run)
            read = [it for node in run for it in node.all_input_nodes if it.op != "get_attr"]
            inputs = [it for it in dict.fromkeys(read) if it not in made]
            if is_python or not any(map(_computes, run)):
                part, held = partial(self._interpreter.evaluate, run), [*inputs, *run]
            else:
                region = Partition(
                    partition.module, run, inputs, [it for it in run if it in needed]
                )
                part, held = partial(_run_region, region, _compile(region, options, set())), inputs
            self._parts.insert(0, (part, [it for it in held if it not in needed]))
            needed.update(inputs)

    def __call__(self, *args: Any) -> list[Any]:
        values = dict(zip(self._inputs, args))
        for part, unneeded in self._parts:
            part(values)
            for node in unneeded:
                del values[node]
        return [self._interpreter.read(values, node) for node in self._outputs]


def _run_region(partition: Partition, run: Callable[..., Any], values: Values) -> None:
    values.update(zip(partition.outputs, run(*[values[node] for node in partition.inputs])))


class _PythonInterpreter(Interpreter):
    """Python decides control flow, and each branch or body is compiled as a graph of its own."""

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        super().__init__(module, lambda body: body)
        self._options = options
        self._bodies: dict[fx.GraphModule, Callable[..., Any]] = {}

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.target is torch.ops.higher_order.cond:
            holds, if_true, if_false, operands = args
            return self._run(if_true if holds else if_false, *operands)
        if node.target is torch.ops.higher_order.while_loop:
            condition, body, carried, others = args
            while self._run(condition, *carried, *others):
                carried = self._run(body, *carried, *others)
            return carried
        return super().call(node, args, kwargs)

    def _run(self, body: fx.GraphModule, *args: Any) -> Any:
        if body not in self._bodies:
            self._bodies[body] = compile_module(body, self._options)
        return self._bodies[body](*args)


def _is_control_flow(node: fx.Node) -> bool:
    return node.target in (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)


def _computes(node: fx.Node) -> bool:
    """Whether it makes or changes a tensor."""
    if (example := example_of(node)) is not None:
        return bool(tensors_in(example))
    return bool(tensors_in([*map(example_of, node.all_input_nodes)])) and not _is_effect(node)


def _whole(node: fx.Node) -> fx.Node:
    """The node that gave the tuple of which this one takes an item, or else this one."""
    source = node.args[0] if node.target is operator.getitem else None
    is_item = isinstance(source, fx.Node) and isinstance(example_of(source), tuple | list)
    return _whole(source) if is_item and len(node.all_input_nodes) == 1 else node


def _runs(
    nodes: Sequence[fx.Node], in_python: Collection[fx.Node]
) -> list[tuple[bool, list[fx.Node]]]:
    """The runs of nodes, each with whether it is Python's. A tuple is taken apart at once, so that
    only tensors and numbers pass between runs. A run ends at a tensor that has a hook, since the
    gradient from a reader in the same region would go around that."""
    hooked = {_whole(it.args[0]) for it in nodes if it.target is register_hook_op}
    items: dict[fx.Node, list[fx.Node]] = {}
    for node in nodes:
        items.setdefault(_whole(node), []).append(node)
    runs: list[tuple[bool, list[fx.Node]]] = []
    ends = True
    for node, group in items.items():
        if ends or runs[-1][0] != (node in in_python):
            runs.append((node in in_python, []))
        runs[-1][1].extend(group)
        ends = node in hooked
    return runs


def _python_only(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """The nodes that would do nothing, or harm, if they ran only once and on fake tensors."""
    return {
        node
        for group in _groups(nodes)
        if any(it.target == "item" or _is_control_flow(it) for it in group)
        or all(map(_is_effect, group))
        for node in group
    }


def _groups(nodes: Sequence[fx.Node]) -> Iterator[list[fx.Node]]:
    """The runs that cannot be divided: each transform of torch.func, and each node outside one."""
    group, depth = [], 0
    for node in nodes:
        name = getattr(node.target, "__name__", "")
        depth += name.endswith("_increment_nesting") - name.endswith("_decrement_nesting")
        group.append(node)
        if not depth:
            yield group
            group = []


def _is_effect(node: fx.Node) -> bool:
    """Whether it gives neither a tensor nor a number, and is not one that the tracer follows."""
    if example_of(node) is not None or node.target is torch._C._set_grad_enabled:
        return False
    if isinstance(op := getattr(node.target, "overloadpacket", node.target), OpOverloadPacket):
        writes = any(schema.is_mutable for schema in op._schemas.values())
        return not (writes or str(op).startswith("aten."))
    if "version" in getattr(node.target, "__name__", ""):  # it sets a tensor's version counter
        return True
    return all(example_of(it) is None for it in node.all_input_nodes)


def _numbers_known_early(inputs: list[fx.Node], nodes: list[fx.Node]) -> dict[fx.Node, None]:
    """The arithmetic on Python numbers that are no sizes, such as a count of steps. A region needs
    a plan for each value of an integer, but one plan serves every value of a float."""
    sizes = free_symbols([t for node in inputs for t in tensors_in(example_of(node))])
    known = {
        node
        for node in inputs
        if isinstance(number := example_of(node), SYMBOLIC)
        and free_symbols(number).isdisjoint(sizes)
    }
    early: dict[fx.Node, None] = {}
    for node in nodes:
        sources = node.all_input_nodes
        unwraps = node.target == "item" and is_wrapped_number(sources[0])
        if unwraps or (isinstance(example_of(node), _NUMBERS) and known.issuperset(sources)):
            known.add(node)
            early[node] = None
    return early
