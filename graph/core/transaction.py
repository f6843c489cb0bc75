"""Calls that change lasting state wholly or not at all, under Ctrl-C and beside other threads.

A transaction calls `begin_commit` before its first lasting write, or runs a replay that has a
COMMIT. A Ctrl-C that came before that point is raised there. One that comes later is held until
the call has returned to its caller.

It also waits for the earlier calls of other threads, if either writes state that the other uses.
Waiting only for earlier calls is fair, and cannot deadlock. A transaction that starts inside
another is a part of that one.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import update_wrapper
from itertools import takewhile
from queue import Empty, SimpleQueue
from threading import get_ident
from typing import Any, NamedTuple, TypeVar

from graph.engines import _kernels
from graph.engines.errors import GraphError

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Item = TypeVar("_Item")
_Call = list[Any]
"""The transaction, its first argument, and then a queue for each thread that waits for it."""

_calls: dict[int, _Call] = {}
"""By thread, the calls that are running or waiting, the earliest first."""

begin_commit = _kernels.Transaction.begin_commit
uninterrupted = _kernels.Transaction.uninterrupted
"""Calls a function with one argument. Inside a transaction, Ctrl-C waits until it has returned."""


class Access(NamedTuple):
    """The ids of the objects that a call reads, and of those that it may change."""

    reads: frozenset[int] = frozenset()
    writes: frozenset[int] = frozenset()

    def conflicts_with(self, other: Access) -> bool:
        return not (
            self.writes.isdisjoint(other.writes)
            and self.writes.isdisjoint(other.reads)
            and self.reads.isdisjoint(other.writes)
        )


def transaction(
    access: Callable[[Any], Access] = lambda _: Access(),
    *,
    one_caller: bool = True,
    waits: bool = True,
) -> Callable[[_Method], _Method]:
    """Decorates a method. `access` is given its object, and is asked only while several threads
    make calls. With `one_caller`, a second call of that object is refused and does not wait. Unless
    it `waits`, it only makes later calls wait."""

    def decorate(method: _Method) -> _Method:
        wrapper: Any = _kernels.Transaction(method, _calls, _enter if waits else None)
        wrapper.access, wrapper.one_caller = access, one_caller
        wrapper.__reduce_ex__ = lambda protocol: method.__qualname__  # as a function is pickled
        return update_wrapper(wrapper, method)  # type: ignore[return-value]

    return decorate


def is_outermost(owner: object) -> bool:
    """Whether this thread's transaction is a call of `owner`, and not one around that."""
    call = _calls.get(get_ident())
    return call is not None and call[1] is owner


def wait_again(owner: object) -> None:
    """For a call of `owner` that has read nothing yet, and has just learnt what it will access."""
    if is_outermost(owner):
        _calls[get_ident()] = call = _calls.pop(get_ident())
        for queue in call[2:]:
            queue.put(None)
        _wait_for_turn(call)


def declared(access: object) -> Access:
    """The `access` of a function that must read its arguments first, and then calls `declare`."""
    return access if isinstance(access, Access) else Access()


def declare(access: Access) -> None:
    call = _calls[get_ident()]
    if call[0].access is declared:  # or it is a part of a call around it
        call[1] = access
        wait_again(access)


def run_to_the_end(actions: Sequence[Callable[[], object]]) -> None:
    """Runs them all, and only then raises whatever interrupted them, such as another signal's
    handler. It repeats an action that was interrupted, so each must bear that. One that fails twice
    has a fault of its own, and ends the run."""
    done, failed_at, interruption = 0, -1, None
    while done < len(actions):
        try:
            while done < len(actions):
                actions[done]()
                done += 1
        except BaseException as error:
            if isinstance(error, Exception) and failed_at == done:
                raise
            failed_at, interruption = done, error
    if interruption is not None:
        try:
            raise interruption
        finally:
            del interruption  # its traceback holds this frame


def take(queue: SimpleQueue[_Item]) -> _Item:
    """`queue.get`. It wakes at times, since a signal that another thread took does not wake it."""
    while True:
        with suppress(Empty):
            return queue.get(timeout=0.05)


def already_running() -> GraphError:
    return GraphError(
        "this graph or step is already running: it has one caller at a time, "
        "so give each thread its own (they can share parameters)"
    )


def _enter(call: _Call) -> None:
    if call[0].one_caller and any(it[1] is call[1] for it in _before(call)):
        raise already_running()
    _wait_for_turn(call)


def _wait_for_turn(call: _Call) -> None:
    access = call[0].access(call[1])
    while rivals := [it for it in _before(call) if access.conflicts_with(it[0].access(it[1]))]:
        rivals[-1].append(woken := SimpleQueue[None]())
        if any(it is rivals[-1] for it in _before(call)):
            take(woken)


def _before(call: _Call) -> list[_Call]:
    return [*takewhile(lambda it: it is not call, _calls.copy().values())]


def _after_fork() -> None:
    """Other threads do not exist in a forked child, and so would never leave."""
    for thread in _calls.keys() - {get_ident()}:
        del _calls[thread]


os.register_at_fork(after_in_child=_after_fork)
