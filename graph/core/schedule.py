"""The node list: a graph's values in the order that they run, with their uses worked out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from arena import Label
from graph.core.leaves import Constant, Input
from graph.core.op import Op, Output
from graph.core.parameter import Parameter, check_dtypes
from graph.core.scope import Scope, joined, with_holders
from graph.core.updates import PartialUpdate, check_frozen
from graph.core.value import Literal, Value
from graph.engines.dtypes import BOOL
from graph.engines.errors import GraphError, add_source

MAX_NODES = 1_000_000


@dataclass(eq=False)
class Segment:
    """The run of nodes that one `checkpoint` call made."""

    token: object
    start: int
    stop: int


@dataclass(eq=False, slots=True)
class ScheduledNode:
    """One node. Values live in numbered slots, and the first output of node i is slot i."""

    op: Op
    label: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    segments: tuple[Segment, ...]
    """The checkpoints around it, outermost first."""
    stream: int
    scope: Scope | None
    source: str
    last_uses: list[int] = field(default_factory=list)


class Schedule:
    def __init__(
        self, outputs: Sequence[Value], updates: Mapping[Parameter, Value] | None = None
    ) -> None:
        updates = updates or {}
        self.output_values, self.next_values = tuple(outputs), updates
        values = reachable([*outputs, *updates, *updates.values()])
        applied = [v for v in values if v.op is not None and not isinstance(v.op, Output)]
        leaves = [value for value in values if value.op is None]
        slots = {id(value): slot for slot, value in enumerate(applied + leaves)}
        self.producers: list[int | None] = [*range(len(applied)), *[None] * len(leaves)]
        """For each slot, the node that writes it, or None for a leaf."""
        written = [self._output_slots(index, value) for index, value in enumerate(applied)]
        for value in values:
            if isinstance(value.op, Output):
                slots[id(value)] = written[slots[id(value.inputs[0])]][value.op.index]
        self.outputs = [slots[id(value)] for value in outputs]
        self.updates = {parameter: slots[id(value)] for parameter, value in updates.items()}
        """The slot of each updated parameter's next value."""
        self.results = [*self.outputs, *self.updates.values()]
        """The slots that are read after the last node."""
        self.inputs = {slots[id(v)]: v for v in leaves if isinstance(v, Input)}
        self.parameters = {slots[id(v)]: v for v in leaves if isinstance(v, Parameter)}
        self.constants = {slots[id(v)]: v for v in leaves if isinstance(v, Constant)}
        self.literals = {slots[id(v)]: v.number for v in leaves if isinstance(v, Literal)}

        self.nodes: list[ScheduledNode] = []
        streams: dict[Op, int] = {}
        segments: tuple[Segment, ...] = ()
        for index, value in enumerate(applied):
            assert value.op is not None
            segments = _enter(segments, value.checkpoints, index)
            inputs = tuple([slots[id(operand)] for operand in value.inputs])
            stream = len(streams)
            if value.op.random:  # a gradient draws the mask of the node that it differentiates
                stream = streams.setdefault(value.op.random_source, stream)
            label = node_label(_name_in_model(value), index)
            place = value.scope, value.source
            self.nodes.append(
                ScheduledNode(value.op, label, inputs, written[index], segments, stream, *place)
            )
        makers = [scope for node in self.nodes for scope in (node.scope, *node.op.scopes) if scope]
        self.scopes = with_holders(makers)
        """The scopes of the modules that made its nodes, and of the modules that hold them."""
        self._makers = frozenset(makers)
        self._attributes = {scope: {**scope.attributes} for scope in self.scopes}
        self._dtypes = {p: p.dtype for p in self.parameters.values()}
        self.random_sources = tuple(streams)
        self.streams = len(streams)
        """How many independent random streams its nodes draw from."""
        self.has_loops = any(node.op.loops for node in self.nodes)
        self.draws = any(node.op.draws for node in self.nodes)
        """Whether it needs random numbers in evaluation too."""

        self.assigned = dict(self.updates)
        """The updates that are copied whole to their parameters."""
        self.changed_at_commit = set(updates)
        """The updated parameters that keep their old values until the pass succeeds."""
        if updates:
            self._write_in_place()

        used = set(self.results)
        for node in reversed(self.nodes):
            node.last_uses.extend({*node.inputs, *node.outputs} - used)
            used.update(node.inputs)

    def _output_slots(self, index: int, node: Value) -> tuple[int, ...]:
        assert node.op is not None
        start = len(self.producers)
        self.producers += [index] * (node.op.outputs - 1)
        return (index, *range(start, len(self.producers)))

    def _write_in_place(self) -> None:
        """Has each update that replaces only a part of its parameter write only that part."""
        reads = Counter([slot for node in self.nodes for slot in node.inputs] + self.results)
        for parameter, result in self.updates.items():
            slot, chain = result, []
            while (index := self.producers[slot]) is not None and isinstance(
                op := self.nodes[index].op, PartialUpdate
            ):
                chain.append((self.nodes[index], op))
                slot = self.nodes[index].inputs[0]
            if self.parameters.get(slot) is not parameter or parameter.dtype == BOOL:
                continue  # no kernel scatters bools
            if len(chain) == 1 and reads[result] == 1:  # the pass does not read the new value
                chain[0][0].op = chain[0][1].deferred()
                del self.assigned[parameter]
            elif all(reads[node.inputs[0]] == 1 for node, _ in chain):  # it reads no old value
                for node, op in chain:
                    node.op = op.in_place()
                del self.assigned[parameter]
                self.changed_at_commit.remove(parameter)

    def with_output(self, value: Value) -> Schedule:
        """The same with one more output, which comes last."""
        longer = Schedule((*self.output_values, value), self.next_values)
        longer._attributes |= self._attributes
        return longer

    def check_changes(self) -> None:
        """Call it whenever a leaf may have been unfrozen or converted, or a module changed."""
        check_frozen(self.updates)
        for leaf in self.inputs.values():
            leaf.check_requires_grad()
        check_dtypes(self._dtypes, "graph")
        for scope, built_with in self._attributes.items():
            scope.check_attributes(built_with)

    def add_source(self, error: GraphError) -> None:
        """Adds the file and line to an error from a replay, which knows only the node's label."""
        message = str(error)
        sources = (it.source for it in self.nodes if message.startswith(f"{it.label}: "))
        add_source(error, next(sources, ""))

    def trainable(self) -> frozenset[int]:
        """The slots of the leaves that ask for a gradient now."""
        leaves: tuple[tuple[int, Input | Parameter], ...] = (
            *self.inputs.items(),
            *self.parameters.items(),
        )
        return frozenset([slot for slot, leaf in leaves if leaf.requires_grad])

    def evaluating(self) -> frozenset[Scope]:
        """The scopes of the modules that are held in evaluation now."""
        return frozenset([scope for scope in self._makers if scope.evaluating])

    def flows(self, leaves: Collection[int]) -> set[int]:
        """The slots from which a gradient could flow to one of these leaves."""
        flows = set(leaves)
        for node in self.nodes:
            passes = node.op.differentiable and not flows.isdisjoint(node.inputs)
            if passes or (node.op.wants_gradient and leaves):
                flows.update(node.outputs)
        return flows

    def paths(self, leaves: Collection[int], roots: Collection[int]) -> set[int]:
        """The slots that lie on a gradient's way from one of the roots to one of the leaves."""
        flows = self.flows(leaves)
        reached = flows.intersection(roots)
        for node in reversed(self.nodes):
            if not reached.isdisjoint(node.outputs):
                reached.update(flows.intersection(node.inputs))
        return reached


def node_label(name: str, index: int) -> Label:
    """What errors call a node, and what the arena knows as the owner of its blocks and pins."""
    return Label(f"{name}#{index}", owner=f"{name}#{index}")


def _name_in_model(node: Value) -> str:
    """Its module's path goes before its op's name, but not before one that the user chose."""
    assert node.op is not None
    if node.scope is None or node.name != node.op.name:
        return node.name
    return joined(node.scope.path(), node.name)


def reachable(outputs: Sequence[Value]) -> list[Value]:
    found = {id(value): value for value in outputs}
    pending = list(found.values())
    count = 0
    while pending:
        value = pending.pop()
        count += value.op is not None
        if count > MAX_NODES:
            raise GraphError(f"a graph may have at most {MAX_NODES:,} nodes")
        for operand in value.inputs:
            if id(operand) not in found:
                found[id(operand)] = operand
                pending.append(operand)
    return sorted(found.values(), key=lambda value: value.serial)


def _enter(
    current: tuple[Segment, ...], tokens: tuple[object, ...], index: int
) -> tuple[Segment, ...]:
    """The segments of the next node: those of the one before, as far as its checkpoints match."""
    shared = 0
    while shared < min(len(current), len(tokens)) and current[shared].token is tokens[shared]:
        current[shared].stop = index + 1
        shared += 1
    return current[:shared] + tuple(Segment(token, index, index + 1) for token in tokens[shared:])
