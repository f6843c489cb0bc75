"""Runs a forward pass's nodes on threads, each as soon as its inputs are there.

A Ctrl-C can fall between any two bytecodes of the calling thread. That thread therefore takes no
lock that is written in Python, as those of `concurrent.futures` and `Thread.start` are: it would
be left held. It uses only queues that are written in C.
"""

from __future__ import annotations

import time
from _thread import start_new_thread
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

from graph.core.access import custom_nodes, ids
from graph.core.custom import CustomOp
from graph.core.guard import without_resets
from graph.core.saver import SavedTensors, Saver
from graph.core.schedule import Schedule, ScheduledNode
from graph.core.transaction import Access, take, transaction

_MAX_WORKERS = 32
_STOP_SECONDS = 0.25  # how long an interrupted pass waits for its custom nodes


def run_when_ready(
    schedule: Schedule,
    slots: dict[int, Any],
    run: Callable[[int], None],
    saved: SavedTensors,
    savers: Sequence[Saver],
) -> None:
    """Returns, or raises a node's error, only once no node is running."""
    nodes = schedule.nodes
    uses = Counter([slot for node in nodes for slot in node.inputs] + schedule.results)
    readers = defaultdict(list)
    missing = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for slot in node.inputs:
            if (producer := schedule.producers[slot]) is not None:
                readers[producer].append(index)
                missing[index] += 1

    ready = [index for index, count in enumerate(missing) if count == 0]
    workers = _Workers(without_resets(saved.arena), run, slots)
    saved.stop_nodes = workers.stop  # for the guard, in case a Ctrl-C cuts the `finally` short
    try:
        while ready or workers.unfinished:
            for index in ready:
                workers.submit(_Task(index, nodes[index], savers[index], copy_context()))
            index, ready = workers.next_finished(), []
            for slot in nodes[index].inputs:
                uses[slot] -= 1
                if uses[slot] == 0:
                    del slots[slot]
            for slot in nodes[index].outputs:
                if uses[slot] == 0:
                    del slots[slot]
            for reader in readers[index]:
                missing[reader] -= 1
                if missing[reader] == 0:
                    ready.append(reader)
    finally:
        if workers.stop():
            saved.stop_nodes = None


class _Task(NamedTuple):
    position: int
    node: ScheduledNode
    saver: Saver
    context: Context

    @transaction(lambda task: Access(writes=ids(custom_nodes([task.node]))), waits=False)
    def run(self, *call: Any) -> None:
        """If its pass leaves it behind, the next pass that has this node waits for it."""
        self.context.run(*call)


class _Workers:
    def __init__(
        self, without_resets: Callable[..., Any], run: Callable[[int], None], slots: dict[int, Any]
    ) -> None:
        self._without_resets, self._run, self._slots = without_resets, run, slots
        self._tasks = SimpleQueue[_Task | None]()
        self._finished = SimpleQueue[int | None]()
        self._running: dict[int, _Task] = {}
        self._errors: list[BaseException] = []
        self._threads = self.unfinished = 0
        self._deadline: float | None = None
        """Once it is stopped: when it gives up on custom nodes."""

    def submit(self, task: _Task) -> None:
        if self._threads == self.unfinished < _MAX_WORKERS:
            start_new_thread(self._start, ())
            self._threads += 1
        self.unfinished += 1
        self._tasks.put(task)

    def next_finished(self) -> int:
        index = take(self._finished)
        self.unfinished -= 1
        if index is not None:
            return index
        while self._running:
            time.sleep(0.001)
        raise self._errors[0]

    def stop(self) -> bool:
        """Starts no more nodes, and says whether none is left running. Python cannot stop a custom
        node, so one that goes on for long is left to finish by itself, and saves nothing."""
        self._deadline = self._deadline or time.monotonic() + _STOP_SECONDS
        self._tasks.put(None)
        while running := [*self._running.copy().values()]:
            custom = all(isinstance(it.node.op, CustomOp) for it in running)
            if custom and time.monotonic() > self._deadline:
                for task in running:
                    task.saver.enabled = False
                return False
            time.sleep(0.001)
        self._errors.clear()  # their tracebacks lead back here, and to the pass's blocks
        return True

    def _start(self) -> None:
        try:
            Thread(target=self._work, name="pinarena-node", daemon=True).start()
        except Exception as error:
            self._errors.append(error)
            self._finished.put(None)

    def _work(self) -> None:
        while task := self._tasks.get():
            self._running[task.position] = task
            finished = None
            try:
                if not (self._deadline or self._errors):
                    task.run(self._without_resets, self._run_node, task)
                    finished = task.position
            except BaseException as error:
                self._errors.append(error)
            del self._running[task.position]
            self._finished.put(finished)
        self._tasks.put(None)

    def _run_node(self, task: _Task) -> None:
        try:
            self._run(task.position)
        finally:
            if self._deadline:  # its pass is over, and may have cleared up already
                task.saver.release()
                self._slots.clear()
