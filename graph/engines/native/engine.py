"""The engine that runs our own C kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from arena import Arena
from graph.engines import _kernels
from graph.engines.base import Counter, Engine, Replay
from graph.engines.errors import BadIndexError
from graph.engines.instructions import COUNT, ISA_NUMBERS, Assembler
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, Machine, Operands
from graph.engines.native import settings
from graph.engines.watch import Watched

HAS_FMA = dict(zip(_kernels.ISAS, _kernels.ISA_HAS_FMA))


def cpu_provenance(threads: int | None = None, isa: str | None = None) -> dict[str, Any]:
    threads, isa = threads or settings.threads, isa or _kernels.isa()
    return {
        "engine": "native",
        "device": "cpu",
        "isa": isa,
        "threads": threads,
        "portable_bits": HAS_FMA[isa],
    }


class NativeEngine(Engine):
    name = "native"

    def __init__(self, arena: Arena) -> None:
        super().__init__(arena)
        self._threads: int | None = None
        self._isa: str | None = None
        self._own_settings = Watched()
        self.settings = settings.watched, self._own_settings

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"_threads": self._threads, "_isa": self._isa}

    @property
    def threads(self) -> int:
        """The most threads that a kernel may use. Set None to follow `set_num_threads` again."""
        return self._threads or settings.threads

    @threads.setter
    def threads(self, count: int | None) -> None:
        self._threads = None if count is None else settings.check_thread_count(count, "threads")
        self._own_settings.changed()

    @property
    def isa(self) -> str:
        """The instruction set of its kernels. Set None to follow the process's again."""
        return self._isa or _kernels.isa()

    @isa.setter
    def isa(self, name: str | None) -> None:
        self._isa = None if name is None else settings.check_isa(name)
        self._own_settings.changed()

    def launch(self, kernel: str, outs: Operands, ins: Operands, params: Sequence[Any]) -> None:
        threads, isa = self._threads or settings.threads, ISA_NUMBERS[self._isa]
        try:
            _kernels.launch(KERNELS[kernel].id, outs, ins, params, threads, self.arena.lease, isa)
        except IndexError as fault:
            raise BadIndexError(KERNELS[kernel].checks, *fault.args[:2]) from None

    def provenance(self) -> dict[str, Any]:
        return cpu_provenance(self._threads, self._isa)

    def machine(self) -> Machine:
        return self._threads or settings.threads, self._isa or _kernels.isa()

    def scratch_bytes(self, launch: Launch) -> int:
        threads, isa = launch.machine or self.machine()
        call = KERNELS[launch.kernel].id, launch.outs, launch.ins, launch.params
        return _kernels.scratch(*call, threads or 1, ISA_NUMBERS[isa])

    def replay(self, launches: Sequence[Launch], counters: Sequence[Counter] = ()) -> Replay:
        return _Replay(self, launches, counters)


def watches_launches(engine: Engine) -> bool:
    """Whether it is a native engine whose `launch` was replaced, to see each op's own launches."""
    own = getattr(engine.launch, "__func__", None) is NativeEngine.launch
    return isinstance(engine, NativeEngine) and not own


class _Replay:
    def __init__(
        self, engine: NativeEngine, launches: Sequence[Launch], counters: Sequence[Counter]
    ) -> None:
        code = Assembler()
        for launch in launches:
            code.launch(launch)
        for counter in counters:
            code.add(COUNT, counter)
        self._replay, self._count = code.finish(engine.threads, engine.isa), len(launches)

    def run(self) -> None:
        self._replay.run([], ())

    def timed(self) -> Sequence[float]:
        return np.diff(self._replay.timed([], ()))[: self._count].tolist()
