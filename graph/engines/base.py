"""The Engine interface. An engine runs kernels on the memory of its arena's device."""

from __future__ import annotations

import ctypes
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from arena import Arena
from graph.engines import runs
from graph.engines.dtypes import BOOL, FLOAT64
from graph.engines.errors import BadIndexError, GraphError, blame
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, Machine, Operands, Phase
from graph.engines.memory import Copies, Memory
from graph.engines.tensor import Owned, Shape, Spec, Tensor
from graph.engines.watch import Watched


class Counter:
    """An integer in host memory that a replay raises by one as it finishes, from C."""

    __slots__ = ("cell", "ptr")

    def __init__(self) -> None:
        self.cell = ctypes.c_int64()
        self.ptr = ctypes.addressof(self.cell)


class Replay(Protocol):
    """Launches over fixed memory, made ready to run many times."""

    def run(self) -> None:
        """A bad index is a BadIndexError that names the node, here or at `synchronize`."""

    def timed(self) -> Sequence[float]:
        """Runs, and returns the seconds of each launch."""


class Engine(ABC):
    """Runs kernels. Ops see only `Tensor` metadata, and act through `memory.empty` and `launch`.

    A subclass gives `launch` and `provenance`, and `supports` if it lacks some kernels. The other
    defaults suit an engine whose launches have finished when they return.
    """

    name: str
    device = "cpu"
    """The name of the kind of device that its arena must be on."""
    location = "cpu"
    """Engines in one location can use each other's lasting state where it lies."""
    widest_float = FLOAT64
    """It refuses inputs, parameters and constants of a wider dtype."""
    settings: Sequence[Watched] = ()
    """Whatever changes when its `provenance` does, so that a compiled step plans again."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        # A strong reference would make a cycle, and keep the slab until the collector next runs.
        engine = weakref.proxy(self)
        self.memory = Memory(arena, lambda *launch: engine.launch(*launch))
        self.location = self.memory.device.location
        self.fallbacks: set[str] = set()
        """For reports: a sentence for each op that ran in another way than by its kernels."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has an empty arena of its own."""
        return _with_new_arena, (type(self), self.arena.options())

    def supports(self, kernel: str, dtype: np.dtype) -> bool:
        """Whether it has this kernel for this dtype. If not, an op runs by its definition.
        `dtype` is never narrow: a kernel for float32 also takes the bfloat16 operands that the
        table allows. The default is all that the kernel table allows."""
        return kernel in KERNELS and dtype in KERNELS[kernel].dtypes

    @classmethod
    def check_dtype(cls, dtype: np.dtype, what: str) -> None:
        """Refuses a user's tensor in a float that is too wide."""
        if dtype.kind == "f" and dtype.itemsize > cls.widest_float.itemsize:
            raise GraphError(
                f"{what} is {dtype}, which the {cls.name} engine lacks: "
                f"convert it to {cls.widest_float}, or use another engine"
            )

    @abstractmethod
    def launch(self, kernel: str, outs: Operands, ins: Operands, params: Sequence[Any]) -> None:
        """Runs a kernel of the table. A bad index is a BadIndexError, here or at `synchronize`."""

    @abstractmethod
    def provenance(self) -> dict[str, Any]:
        """What runs the kernels: `engine`, `device`, `isa` and `threads`, and `portable_bits`,
        which is True if it gives the same bits as every other machine that says so."""

    def machine(self) -> Machine:
        """Its settings at this moment. Another thread may change them, so whoever makes a plan asks
        once, and uses the answer both for the plan and for its key."""
        ran = self.provenance()
        return ran.get("threads"), ran.get("isa")

    def announce(self, provenance: dict[str, Any]) -> None:
        """Records, for `graph.provenance`, that a forward or a compiled call has run."""
        runs.record(self, provenance)

    def one_pass(self) -> AbstractContextManager[None]:
        """The scope of a pass: it surrounds the launches, and the `synchronize` that ends them."""
        return nullcontext()

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all launches, and raises any fault that they reported."""

    def fetch(self, copies: Copies, after: Replay | None = None) -> None:
        """Ends a pass: runs `after`, synchronizes, and copies the results to the host."""
        if after is not None:
            after.run()
        self.synchronize()
        self.memory.download_all(copies)

    def view(self, tensor: Tensor) -> Any:
        """`memory.view`, for a `launch` that computes with the arrays of the device's library."""
        return self.memory.view(tensor)

    def call(
        self,
        function: Callable[..., Sequence[Tensor]],
        ins: Sequence[Any],
        specs: Callable[[], Sequence[Spec]],
        label: str,
        keeps_inputs: bool = False,
    ) -> Sequence[Tensor]:
        """Runs `function(engine, *ins)`: Python that needs the data itself. A tracer records the
        call instead, for which it needs the results' specs, and to know if the function may hold
        on to its inputs."""
        return function(self, *ins)

    def scratch_bytes(self, launch: Launch) -> int:
        """The temporary memory that a launch needs on its `machine`. A replay is given it as
        `launch.scratch`, and the method `launch` allocates its own."""
        return 0

    def replay(self, launches: Sequence[Launch], counters: Sequence[Counter] = ()) -> Replay:
        """Makes launches over fixed memory ready to run many times. Each run that succeeds raises
        the counters by one."""
        return _Loop(self, launches, counters)

    def commit(self, launches: Sequence[Launch], counters: Sequence[Counter] = ()) -> None:
        """Runs launches that change lasting state: all of them or, if anything fails, none."""
        self.synchronize()
        empty = partial(self.memory.empty, dtype=BOOL, label="scratch")
        self.replay(self.sharing_scratch(launches, empty), counters).run()

    def sharing_scratch(
        self,
        launches: Sequence[Launch],
        empty: Callable[[Shape], Tensor],
        machine: Machine | None = None,
    ) -> list[Launch]:
        """Copies of launches that run in turn, which all use one scratch tensor from `empty`."""
        machine = machine or self.machine()
        launches = [replace(it, machine=machine) for it in launches]
        needs = [self.scratch_bytes(launch) for launch in launches]
        scratch = empty((max(needs),)) if any(needs) else None
        return [replace(it, scratch=scratch) if n else it for it, n in zip(launches, needs)]


def _with_new_arena(kind: type[Engine], options: dict[str, Any]) -> Engine:
    return kind(Arena(**options))


class _Loop:
    """A replay that is only a loop over `launch`."""

    def __init__(
        self, engine: Engine, launches: Sequence[Launch], counters: Sequence[Counter]
    ) -> None:
        self._engine, self._launches, self._counters = engine, launches, counters

    def run(self) -> None:
        # Any launch may run out of memory, so those that ran before it are undone.
        memory = self._engine.memory
        written = [t for it in self._launches if it.phase is Phase.UPDATE for t in it.outs]
        before = [(t, memory.download(t)) for t in written if t and type(t.buffer) is Owned]
        try:
            self.timed()
        except BadIndexError:
            # Checks run before any update, and what they wrote, such as a gradient's norm, stays.
            raise
        except BaseException:
            for t, array in before:
                memory.write(t, array)
            raise

    def timed(self) -> list[float]:
        seconds = []
        for it in self._launches:
            start = time.perf_counter()
            try:
                self._engine.launch(it.kernel, it.outs, it.ins, it.params)
            except Exception as error:
                blame(error, it.label or it.kernel)
                raise
            seconds.append(time.perf_counter() - start)
        for counter in self._counters:
            counter.cell.value += 1
        return seconds
