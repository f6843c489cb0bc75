"""Starts the ranks of a step that `Graph.compile` made from the same weights."""

from __future__ import annotations

from graph.compile.step.group import StepGroup
from graph.core.parameter_keys import Naming, look_alikes
from graph.core.state import State
from graph.distributed.barrier import digest
from graph.distributed.ranks import Ranks
from graph.distributed.shared_state import SharedState


def start_graph(ranks: Ranks, group: StepGroup, naming: Naming, rng: State) -> None:
    """`naming` has the parameters of the graph and of the group's optimizer."""
    assert group.optimizer is not None
    keys = {p: key for key, p in naming.named.items()}
    alike = look_alikes({key: role.shape for key, role in naming.roles.items()}).values()
    digests = {
        "the names of their parameters": digest([*naming.named]),
        "the order in which layers with no names are created and used": digest(
            [sorted(own, key=lambda key: naming.roles[key].order) for own in alike]
        ),
        "the optimizer's parameters": digest([keys[p] for p in group.optimizer.params]),
    }
    ranks.rng = rng
    others = [rng, *group.optimizer.moments()]
    turns = [naming.roles[keys[p]].order for p in group.optimizer.params]
    used = sorted(range(len(turns)), key=turns.__getitem__)
    model = [SharedState(p.state) for p in keys]
    ranks.start(model, [*map(SharedState, others)], group.agreed, digests, used)
    for p in keys:
        p.version.cell.value += 1
