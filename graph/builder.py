"""Builder: declares inputs, adds custom nodes, and builds graphs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from arena import Arena
from graph.check.custom import CheckedOp
from graph.core.custom import CustomOp
from graph.core.fixed import fixed
from graph.core.leaves import Input, apply, outputs_of
from graph.core.node import Node
from graph.core.op import Op
from graph.core.state import State
from graph.core.value import Value, open_checkpoints
from graph.engines import ENGINES
from graph.engines.base import Engine
from graph.engines.dtypes import INT64
from graph.engines.errors import GraphError
from graph.executor import Graph

_Result = TypeVar("_Result")
# It is odd, and far from any difference between seeds that people choose.
_SEED_STRIDE = 0x2545F4914F6CDD1D


@fixed("arena engine seed check", "make another Builder")
class Builder:
    """`engine` is "native", "numpy", "cuda", "wgpu" or an Engine subclass. With no `arena` it makes
    one of its own. `seed` fixes every mask and draw. `check` turns on the arena's poison and trace,
    and stops at the first NaN, at an infinite loss or gradient, at a step block that a node keeps
    without saving, and at a save that was changed.

    Masks and draws follow from the seed, the node, and the graph's random counter. That starts at
    zero, and counts the calls that drew and succeeded. Two builders with one seed draw alike, but
    graphs of one builder with different random nodes do not. The seed plays no part in the initial
    weights of layers: `nn.manual_seed` sets those.
    """

    def __init__(
        self,
        arena: Arena | None = None,
        engine: str | type[Engine] = "native",
        seed: int = 0,
        *,
        check: bool = False,
    ) -> None:
        kind = ENGINES.get(engine) if isinstance(engine, str) else engine
        if not (isinstance(kind, type) and issubclass(kind, Engine)):
            raise GraphError(f"there is no engine {engine!r}: choose from {', '.join(ENGINES)}")
        if not isinstance(seed, int | np.integer) or not 0 <= operator.index(seed) < 2**63:
            raise GraphError(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}")
        if arena is None:
            arena = Arena(device=kind.device)
        if not isinstance(arena, Arena) or arena.device != kind.device:
            raise GraphError(
                f"the {kind.name} engine needs an Arena(device={kind.device!r}), not {arena!r}"
            )
        self.arena, self.engine, self.seed, self.check = arena, engine, int(seed), bool(check)
        self._engine = kind(arena)
        if check:
            arena.poison = arena.trace = True
        self._inputs: list[str] = []
        self._nodes: dict[int, Node] = {}
        self._seeds: dict[tuple[Op, ...], int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"arena": None, "_nodes": [*self._nodes.values()]}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        nodes = {id(node): node for node in fields["_nodes"]}
        vars(self).update(fields, arena=fields["_engine"].arena, _nodes=nodes)

    def input(self, name: str, dtype: Any = None, requires_grad: bool = False) -> Value:
        """Declares an input. With `requires_grad`, `Graph.backward` returns its gradient.

        A call may give a number, a list, or any array that NumPy or DLPack can read, in any layout.
        A PyTorch tensor gives only its values, so no gradient goes back to it. Sparse arrays are
        made dense. Complex numbers, text and masked entries are refused. Contiguous NumPy arrays
        that need no cast are the quickest.

        With no `dtype`, integers become int64, and floats take the dtype that the graph's float
        parameters share. Parameters in `updates` count for that only if there are no others.
        """
        if not isinstance(name, str) or name in ("", "parallel"):
            raise GraphError(f"an input's name is any text but '' and 'parallel', not {name!r}")
        if name in self._inputs:
            raise GraphError(f"there is already an input named {name!r}")
        value = Input(name, dtype, requires_grad)
        self._inputs.append(name)
        return value

    def add(self, node: Node, *inputs: Any, outputs: int = 1) -> Any:
        """Applies a custom node to values, parameters among them. Returns its value, or a tuple of
        values if it has several `outputs`."""
        if type(outputs) is bool or not isinstance(outputs, int | np.integer) or outputs < 1:
            raise GraphError(f"outputs must be a whole number from 1, not {outputs!r}")
        if not isinstance(node, Node):
            raise GraphError(f"add takes an instance of a Node subclass, not {node!r}")
        if id(node) in self._nodes:
            raise GraphError(
                f"{node.name}: this instance was already added; a node has one set of saves, "
                "so make another instance"
            )
        op = (CheckedOp if self.check else CustomOp)(node, int(outputs))
        values = outputs_of(apply(op, *inputs))
        self._nodes[id(node)] = node
        return values if outputs > 1 else values[0]

    def build(self, *outputs: Any, updates: Mapping[Any, Any] | None = None) -> Graph:
        """A graph of the nodes that the outputs need, in the order that they were written.

        `updates` gives the next values of parameters that do not train, each with the parameter's
        shape and kind of dtype. Each forward or compiled call computes them from the values that it
        saw, and assigns them all if it succeeds, in evaluation and under `accumulate` too. Backward
        still sees the old values. A graph may have updates and no outputs.
        """
        rng = State.of(np.array([self.seed, 0]), INT64)
        g = Graph(outputs, self._engine, rng, self._inputs, self.check, updates)
        # Each graph numbers its random nodes from zero, so one with other nodes needs another seed.
        if sources := g.schedule.random_sources:
            fresh = (self.seed + len(self._seeds) * _SEED_STRIDE) % 2**63
            rng.write([self._seeds.setdefault(sources, fresh), 0])
        return g


def checkpoint(fn: Callable[..., _Result], *values: Any) -> _Result:
    """`fn(*values)`, saving only what flows into it. Backward runs it again, with the same dropout
    masks, so the results have the same bits in less memory.

    Outer values that `fn` uses are saved as its arguments are. Running statistics update only once.
    Checkpoints nest, and work in a compiled step too. A custom node inside one must give the same
    result each time.
    """
    token = open_checkpoints.set((*open_checkpoints.get(), object()))
    try:
        return fn(*values)
    finally:
        open_checkpoints.reset(token)
