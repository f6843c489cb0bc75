"""The barrier at which ranks vote on errors, and compare their settings."""

from __future__ import annotations

import zlib
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from graph.distributed.communicators import Communicator, Transfer, complete
from graph.engines.errors import GraphError

Digests = Mapping[str, int]
"""By what a user would call them, numbers that must be equal on all ranks."""


def digest(item: object) -> int:
    return zlib.crc32(repr(item).encode())


class Settings:
    """Things that must print alike on all ranks. They are fixed, and so are digested only once."""

    def __init__(self, shown: Mapping[str, object]) -> None:
        self.shown = {name: repr(item) for name, item in shown.items()}
        self.digest = digest(self.shown)


NO_SETTINGS = Settings({})


def barrier(
    comm: Communicator,
    settings: Settings,
    digests: Digests,
    item: tuple[Any, ...],
    flags: tuple[bool, bool],
    error: BaseException | None,
) -> tuple[list[Any], int, int]:
    """Raises unless every rank got here with no error, and with the same settings and digests. A
    rank that brings an error returns, and raises that itself. If all is well, it is one all-reduce.

    It returns each rank's item, or only one if they are equal, and then for each flag whether any
    rank raised it."""
    agreed, own = hash((settings.digest, *digests.values())) >> 2, hash(item) >> 2
    early = True
    # The maxima of a number and of its negation tell whether all ranks have the same one.
    while early:  # some rank is still in backward, and this vote has answered its `early_vote`
        votes = np.array([False, agreed, -agreed, own, -own, error is not None, *flags], np.int64)
        complete(comm.maximum(votes))
        early, highest, lowest, highest_item, lowest_item, failed, first, second = votes.tolist()
    if failed:
        reports = comm.all_gather(None if error is None else f"{type(error).__name__}: {error}")
        if error is None:
            failures = [f"rank {rank} failed: {text}" for rank, text in enumerate(reports) if text]
            raise GraphError("; ".join(failures))
        return [], False, False
    if highest != -lowest:
        raise _disagreement(comm.all_gather({**settings.shown, **digests}))
    return [item] if highest_item == -lowest_item else comm.all_gather(item), first, second


def early_vote(comm: Communicator, item: tuple[int, ...]) -> Generator[Transfer, None, bool]:
    """Whether every rank casts this vote with the same item. It has the form of a barrier's vote,
    since other ranks may be at one."""
    agreed = hash(item) >> 2
    votes = np.array([True, agreed, -agreed, 0, 0, False, False, False], np.int64)
    yield from comm.maximum(votes)
    return bool(votes[1] == -votes[2])


def _disagreement(ranks: list[dict[str, object]]) -> GraphError:
    first = ranks[0]
    rank, other = next((rank, it) for rank, it in enumerate(ranks) if it != first)
    name = next(name for name in first | other if first.get(name) != other.get(name))
    ours, theirs = first.get(name), other.get(name)
    # A digest or a long list would tell the user nothing.
    plain = all(isinstance(it, str) and len(it) < 40 for it in (ours, theirs))
    detail = f"rank 0 has {ours}, and rank {rank} has {theirs}"
    return GraphError(
        f"the ranks disagree on {name}: {detail if plain else f'rank {rank} differs from rank 0'}"
    )
