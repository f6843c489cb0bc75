"""Reads Dynamo's graphs, and runs their nodes as the plain PyTorch calls that they stand for."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from inspect import signature, unwrap
from typing import Any

import torch
import torch.utils.checkpoint
from torch import fx
from torch._functorch.predispatch import lazy_load_decompositions
from torch._ops import HigherOrderOperator

from graph.torch.errors import Refused
from graph.torch.ir.program import Place, tensors_in
from graph.torch.tensors.dtypes import autocast_problem, backend_problem
from graph.torch.trace.modules import PYTORCH_FOLDER, Modules

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
_KEY = re.compile(r"\w+")
# These change nothing for a graph that has passed `check_tensors`, and that Dynamo has run once.
_NO_OPS = (
    torch.amp._enter_autocast,
    torch.amp._exit_autocast,
    torch._C._log_api_usage_once,
    unwrap(torch._C._autograd._saved_tensors_hooks_disable),  # Arena.track wraps it
    torch._C._autograd._saved_tensors_hooks_enable,
    lazy_load_decompositions,
)


def example_of(node: fx.Node) -> Any:
    """Dynamo's fake tensors or symbolic number for the node. None if it has no such result."""
    return node.meta.get("example_value")


def is_wrapped_number(node: fx.Node) -> bool:
    """Dynamo passes a float as a tensor, whose item the graph or one of its bodies then takes."""
    wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    readers = [user.target for user in node.users]
    return wrapped and all(it == "item" or isinstance(it, HigherOrderOperator) for it in readers)


def place_of(node: fx.Node) -> Place:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [it for it in frames if not it[0].startswith(PYTORCH_FOLDER)] or frames
    line = "{}:{}, in {}".format(*own[-1]) if own else ""
    sources = [source for source, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return Place(line, _path(sources[-1]) if sources else "")


def _path(source: str) -> str:
    """Dynamo names a module by the expression that reaches it from a variable or from a closure's
    cell, such as "L['self'].layers.0"."""
    keys = [it for it in _KEY.findall(source) if it not in ("getattr", "_modules")][2:]
    while "cell_contents" in keys:
        del keys[: keys.index("cell_contents") + 1]
    return ".".join(keys)


def _place_from(node: fx.Node) -> Place:
    """The place of the first node from this one that has a line. A change of mode has none."""
    while not place_of(node).line and node.op != "output":
        node = node.next
    return place_of(node)


def describe(node: fx.Node) -> str:
    name, place = getattr(node.target, "__name__", node.target), place_of(node)
    return f"{name}, at {place}," if place.line else str(name)


def check_tensors(module: fx.GraphModule) -> None:
    """Refuses a graph with a tensor that none of ours can hold."""
    if problem := autocast_problem():
        raise Refused(problem)
    graphs = [it.graph for it in module.modules() if isinstance(it, fx.GraphModule)]
    for node in [node for graph in graphs for node in graph.nodes]:
        if node.target is torch.amp._enter_autocast and node.args[0] == "cpu" and node.args[2]:
            with torch.autocast("cpu"):
                raise Refused(f"at {_place_from(node)}: {autocast_problem()}")
        for t in tensors_in(example_of(node)):
            if problem := backend_problem(t):
                raise Refused(f"{_tensor_name(node)} {problem}")


def _tensor_name(node: fx.Node) -> str:
    if node.op != "placeholder":
        return f"the result of {describe(node)}"
    source = getattr(node.meta.get("grapharg"), "source", None)
    reader = f" of {describe(next(iter(node.users)))}" if node.users else ""
    return f"the input {source.name if source else node.name}{reader}"


class Interpreter(fx.Interpreter):
    """Runs some nodes of a graph. `subgraph` gives the stand-in for a higher-order op's body."""

    def __init__(self, module: fx.GraphModule, subgraph: Callable[[fx.GraphModule], Any]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self._subgraph = subgraph

    def evaluate(self, nodes: Iterable[fx.Node], values: dict[fx.Node, Any]) -> None:
        """Adds the nodes' results to `values`."""
        for node in nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), partial(self.read, values))
            values[node] = self.call(node, args, kwargs)

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        return getattr(self, node.op)(node.target, args, kwargs)

    def read(self, values: dict[fx.Node, Any], node: fx.Node) -> Any:
        if node.op != "get_attr":
            return values[node]
        held = self.fetch_attr(node.target)
        return self._subgraph(held) if isinstance(held, fx.GraphModule) else held


class TracedInterpreter(Interpreter):
    """Runs under the tracer, and tells it where in the user's program each node is."""

    def __init__(self, module: fx.GraphModule, modules: Modules) -> None:
        super().__init__(module, lambda body: TracedInterpreter(body, modules).run_whole)
        self._modules = modules
        self.running: fx.Node | None = None
        """After an error, the node that raised it."""

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        self.running, self._modules.place = node, place_of(node)
        if node.target == "item" and not isinstance(args[0], torch.Tensor):
            result = args[0]  # a wrapped number, which the region has unwrapped
        elif not isinstance(node.target, HigherOrderOperator):
            result = super().call(node, args, kwargs)
        elif plain := _PLAIN_FORMS.get(node.target.name()):
            result = plain(*args, **kwargs)
        else:
            raise Refused("there is no rule for this higher-order op")
        self.running = None
        return result

    def run_whole(self, *args: Any) -> Any:
        values = dict(zip(placeholders(self.graph), args, strict=True))
        self.evaluate(calls(self.graph), values)
        return fx.node.map_arg(returned(self.graph), partial(self.read, values))


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def calls(graph: fx.Graph) -> list[fx.Node]:
    calls = [it for it in graph.nodes if it.op.startswith("call_")]
    return [it for it in calls if unwrap(it.target) not in _NO_OPS]


def returned(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


def _apply_function(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    *args: Any,
    non_differentiable_idx: Sequence[int],
    saved_for_backward_idx: Sequence[int],
    dirty_idx: Sequence[int] = (),
) -> Any:
    """Dynamo has split a user's `autograd.Function` into two graphs. This joins them again."""

    class Joined(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            result, saved = forward(*inputs)
            outputs = result if isinstance(result, tuple | list) else (result,)
            ctx.others = {i: it for i, it in enumerate(saved) if i not in saved_for_backward_idx}
            ctx.save_for_backward(*[it for i, it in enumerate(saved) if i not in ctx.others])
            if dirty_idx:
                ctx.mark_dirty(*[outputs[i] for i in dirty_idx])
            ctx.mark_non_differentiable(*[outputs[i] for i in non_differentiable_idx])
            return result if outputs is not result else tuple(result)

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            saved = list(ctx.saved_tensors)
            for position, item in ctx.others.items():
                saved.insert(position, item)
            return tuple(backward(*grads, *saved))

    Joined.__name__ = "an autograd.Function"  # Dynamo does not keep its name
    return Joined.apply(*args)


def _checkpoint(body: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """PyTorch's own options choose how to repeat the body, and never what it gives."""
    own = {*signature(torch.utils.checkpoint.checkpoint).parameters, "preserve_rng_state"}
    kwargs = {name: it for name, it in options.items() if name not in own - {"args", "kwargs"}}
    return torch.utils.checkpoint.checkpoint(body, *args, use_reentrant=False, **kwargs)


def _register_hook(t: torch.Tensor, hook: Callable[..., Any], *captured: Any) -> torch.Tensor:
    t.register_hook(lambda grad: hook(grad, *captured))
    return t


_PLAIN_FORMS: dict[str, Callable[..., Any]] = {
    "autograd_function_apply": _apply_function,
    "tag_activation_checkpoint": _checkpoint,
    "register_hook": _register_hook,
    "wrap": lambda body, *args, **kwargs: body(*args, **kwargs),
    "invoke_subgraph": lambda body, identifier, *args: body(*args),
    "hints_wrapper": lambda body, args, kwargs, hints: body(*args, **kwargs),
}
