"""Runs a forward pass's nodes on threads, each as soon as its inputs are there."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any

from graph.core.schedule import Schedule

_MAX_WORKERS = 32


def run_when_ready(schedule: Schedule, slots: dict[int, Any], run: Callable[[int], None]) -> None:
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
    running: dict[Future[None], int] = {}
    with ThreadPoolExecutor(_MAX_WORKERS, "pinarena-node") as pool:
        while ready or running:
            for index in ready:
                running[pool.submit(copy_context().run, run, index)] = index
            ready = []
            for future in sorted(
                wait(running, return_when=FIRST_COMPLETED).done, key=running.__getitem__
            ):
                future.result()
                index = running.pop(future)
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
