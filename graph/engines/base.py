"""The engine interface. Its defaults serve any engine whose memory is the host's."""

from __future__ import annotations

import ctypes
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from arena import Arena
from graph.engines.arrays import aligned_zeros, as_array
from graph.engines.errors import blame
from graph.engines.tensor import BOOL, Owned, Shape, Spec, Tensor, row_major

Operands = Sequence[Tensor | None]
last_run: dict[str, Any] = {}


class Launch(NamedTuple):
    """A launch that is kept for later."""

    kernel: str
    outs: Operands
    ins: Operands
    params: Sequence[Any] = ()
    label: str = ""
    scratch: Tensor | None = None


class Counter:
    """An integer in host memory that a replay raises by one as it finishes, from C."""

    __slots__ = ("cell", "ptr")

    def __init__(self) -> None:
        self.cell = ctypes.c_int64()
        self.ptr = ctypes.addressof(self.cell)


class Boundary(NamedTuple):
    """Where a replay that is a whole step takes its named inputs and leaves its outputs."""

    names: tuple[str, ...] = ()
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()


class Replay(Protocol):
    """Launches over fixed memory, made ready to run many times."""

    def run(self) -> None: ...

    def timed(self) -> Sequence[float]:
        """Runs, and returns the seconds of each launch."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        """A shortcut for copying inputs in, `run`, and copying outputs out. It may decline by
        returning None, and must unless the inputs have exactly the planned shapes and dtypes."""


class Engine(ABC):
    """Owns the data. Ops see only `Tensor` metadata, and act through `empty` and `launch`."""

    name: str
    device = "cpu"
    location = "cpu"
    """Engines in one location can use each other's lasting state where it lies."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena

    @abstractmethod
    def launch(self, kernel: str, outs: Operands, ins: Operands, params: Sequence[Any]) -> None:
        """Runs a kernel of the table. A bad index is a BadIndexError, here or at `synchronize`."""

    @abstractmethod
    def provenance(self) -> dict[str, Any]:
        """What runs the kernels: `engine`, `device`, `isa` and `threads`."""

    def announce(self) -> None:
        """Makes this engine the one that `graph.provenance` reports."""
        global last_run
        last_run = self.provenance()

    def one_pass(self) -> AbstractContextManager[None]:
        """Surrounds the launches of a pass, and the `synchronize` that ends it."""
        return nullcontext()

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all launches, and raises any fault that they reported."""

    def empty(self, shape: Shape, dtype: np.dtype, label: str | None = None) -> Tensor:
        """A step block, freed when the last tensor over it goes."""
        block = self.arena.lease(prod(shape) * dtype.itemsize, label)
        return Tensor(block, 0, shape, row_major(shape), dtype)

    def persistent(self, shape: Shape, dtype: np.dtype) -> Tensor:
        """Zeros that no reset touches."""
        return Tensor.of(aligned_zeros(shape, dtype))

    def view(self, tensor: Tensor) -> Any:
        """An array of this engine's library over the tensor's own memory."""
        size = tensor.dtype.itemsize
        layout = tensor.offset * size, tuple([stride * size for stride in tensor.strides])
        if type(tensor.buffer) is Owned:
            return np.ndarray(tensor.shape, tensor.dtype, tensor.buffer.array, *layout)
        return self.arena.view(tensor.buffer, tensor.shape, tensor.dtype, *layout)

    def as_array(self, given: Any, what: str) -> Any:
        """What a user passed, as an array that `write` takes."""
        return as_array(given, what)

    def write(self, tensor: Tensor, array: Any) -> None:
        np.copyto(self.view(tensor), array, casting="unsafe")

    def upload(self, array: Any, dtype: np.dtype | None = None, label: str | None = None) -> Tensor:
        """Copies an array into a step block."""
        tensor = self.empty(array.shape, dtype or array.dtype, label)
        self.write(tensor, array)
        return tensor

    def download(self, tensor: Tensor) -> np.ndarray:
        """Copies a tensor into a NumPy array that belongs to the caller."""
        return self.view(tensor).copy()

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
        """What a launch needs beside its operands; `launch` finds that for itself."""
        return 0

    def replay(
        self,
        launches: Sequence[Launch],
        counters: Sequence[Counter] = (),
        boundary: Boundary = Boundary(),  # noqa: B008
    ) -> Replay:
        return _Loop(self, launches, counters)

    def commit(self, launches: Sequence[Launch], counters: Sequence[Counter] = ()) -> None:
        """Runs launches that change lasting state: all of them or, if anything fails, none."""
        self.synchronize()
        ready = []
        for launch in launches:
            nbytes = self.scratch_bytes(launch)
            scratch = self.empty((nbytes,), BOOL, "scratch") if nbytes else None
            ready.append(launch._replace(scratch=scratch) if scratch else launch)
        self.replay(ready, counters).run()


class _Loop:
    """A replay that is only a loop over `launch`."""

    def __init__(
        self, engine: Engine, launches: Sequence[Launch], counters: Sequence[Counter]
    ) -> None:
        self._engine, self._launches, self._counters = engine, launches, counters

    def run(self) -> None:
        self.timed()

    def timed(self) -> list[float]:
        seconds = []
        for kernel, outs, ins, params, label, _ in self._launches:
            start = time.perf_counter()
            try:
                self._engine.launch(kernel, outs, ins, params)
            except Exception as error:
                blame(error, label or kernel)
                raise
            seconds.append(time.perf_counter() - start)
        for counter in self._counters:
            counter.cell.value += 1
        return seconds

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        return None
