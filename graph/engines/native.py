"""The engine that runs our own C kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graph.engines import _kernels, settings
from graph.engines.base import Boundary, Counter, Engine, Replay
from graph.engines.errors import BadIndexError, blame
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, Operands

_IDS = {name: number for number, name in enumerate(_kernels.KERNELS)}


def cpu_provenance() -> dict[str, Any]:
    return {"engine": "native", "device": "cpu", "isa": _kernels.isa(), "threads": settings.threads}


class NativeEngine(Engine):
    name = "native"

    def launch(self, kernel: str, outs: Operands, ins: Operands, params: Sequence[Any]) -> None:
        try:
            _kernels.launch(_IDS[kernel], outs, ins, params, settings.threads, self.arena.lease)
        except IndexError as fault:
            raise BadIndexError(KERNELS[kernel].checks, *fault.args[:2]) from None

    def provenance(self) -> dict[str, Any]:
        return cpu_provenance()

    def scratch_bytes(self, launch: Launch) -> int:
        kernel = _IDS[launch.kernel]
        return _kernels.scratch(kernel, launch.outs, launch.ins, launch.params, settings.threads)

    def replay(
        self,
        launches: Sequence[Launch],
        counters: Sequence[Counter] = (),
        boundary: Boundary = Boundary(),  # noqa: B008
    ) -> Replay:
        return _Replay(launches, counters, boundary)


class _Replay:
    """Turns the C replay's bare faults into errors that name the node."""

    def __init__(
        self, launches: Sequence[Launch], counters: Sequence[Counter], boundary: Boundary
    ) -> None:
        self._launches = launches
        calls = tuple(
            [(_IDS[it.kernel], it.outs, it.ins, it.params, it.scratch) for it in launches]
        )
        self._replay = _kernels.Replay(calls, settings.threads, *boundary, tuple(counters))

    def run(self) -> None:
        try:
            self._replay.run()
        except IndexError as fault:
            raise self._error(*fault.args) from None

    def timed(self) -> Sequence[float]:
        try:
            return self._replay.timed().tolist()
        except IndexError as fault:
            raise self._error(*fault.args) from None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        try:
            return self._replay.call(args, kwargs)
        except IndexError as fault:
            raise self._error(*fault.args) from None

    def _error(self, value: int, limit: int, position: int) -> BadIndexError:
        launch = self._launches[position]
        error = BadIndexError(KERNELS[launch.kernel].checks, value, limit)
        blame(error, launch.label)
        return error
