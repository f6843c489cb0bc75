"""The engine that runs the kernels of csrc/cuda, in order on its arena's stream."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from arena import Arena
from arena.adapters import cupy as adapter
from graph.engines.arrays import check_array, held_as
from graph.engines.base import Boundary, Counter, Engine, Replay
from graph.engines.cuda.driver import CU_STREAM_PER_THREAD, Command, Stream, device_of
from graph.engines.cuda.launches import LOWERINGS
from graph.engines.cuda.lowering import Lowering, address, pack
from graph.engines.cuda.replay import GraphReplay
from graph.engines.errors import BadIndexError, GraphError, blame
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, Operands
from graph.engines.memory import Memory
from graph.engines.program import single
from graph.engines.tensor import BOOL, DTYPES, INT64, Owned, Shape, Spec, Tensor

# The engines whose turn this context has. The threads of a parallel pass inherit it.
_turns: ContextVar[tuple[CudaEngine, ...]] = ContextVar("turns", default=())


class Ready(NamedTuple):
    """The commands of a launch, and the scratch that must live until they are queued."""

    commands: list[Command]
    scratch: Tensor | None


class CudaEngine(Engine, Memory):
    name = "cuda"
    device = "cuda"

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self._slab = slab = adapter.slab_of(arena)
        if slab.stream == CU_STREAM_PER_THREAD:
            raise GraphError(
                "the cuda engine needs one stream for all threads, not the per-thread default: "
                "make the arena inside `with cupy.cuda.Stream():`"
            )
        self.stream = Stream(device_of(slab.driver, slab.context), slab.stream)
        self.location = f"cuda:{slab.device_id} stream {slab.stream}"
        self.unchecked = False
        """Whether a kernel may have set the status word since it was last read."""
        self._status = self.persistent((3,), INT64)  # a Status of common.cuh
        self._faults: dict[tuple[str, str], int] = {}
        self._numbering = threading.Lock()
        self._turn = threading.Lock()

    @property
    def memory(self) -> Memory:  # type: ignore[override]
        return self

    def provenance(self) -> dict[str, Any]:
        gpu = self.stream.device
        return {"engine": self.name, "device": gpu.name, "isa": f"sm_{gpu.arch}", "threads": None}

    # ---- Launches ----

    def launch(self, kernel: str, outs: Operands, ins: Operands, params: Sequence[Any]) -> None:
        label = getattr(outs[0].buffer, "label", None) if outs and outs[0] else None
        with self._own_turn():
            self._run([Launch(kernel, outs, ins, params, label or "")])

    def commit(self, launches: Sequence[Launch], counters: Sequence[Counter] = ()) -> None:
        with self.one_pass():
            self.raise_fault()
            self._run(launches)
            self.raise_fault()
            for counter in counters:
                counter.cell.value += 1

    def replay(
        self,
        launches: Sequence[Launch],
        counters: Sequence[Counter] = (),
        boundary: Boundary = Boundary(),  # noqa: B008
    ) -> Replay:
        return GraphReplay(self, launches, counters, boundary)

    def scratch_bytes(self, launch: Launch) -> int:
        return self.lower(launch).scratch_bytes

    def lower(self, launch: Launch) -> Lowering:
        lowering = Lowering(self.stream.device.multiprocessors)
        LOWERINGS[launch.kernel](lowering, launch.outs, launch.ins, launch.params)
        return lowering

    def prepare(self, launches: Sequence[Launch]) -> list[Ready]:
        """Does all that can fail, compiling and allocating, before anything runs."""
        lowerings = [self.lower(launch) for launch in launches]
        self.stream.device.load({grid.module for it in lowerings for grid in it.grids})
        return [self._ready(*pair) for pair in zip(launches, lowerings)]

    def _ready(self, launch: Launch, lowering: Lowering) -> Ready:
        scratch, fault = launch.scratch, 0
        if scratch is None and lowering.scratch_bytes:
            scratch = self.empty((lowering.scratch_bytes,), BOOL, "scratch")
        if what := KERNELS[launch.kernel].checks:
            with self._numbering:
                culprit = what, launch.label or launch.kernel
                fault = self._faults.setdefault(culprit, len(self._faults) + 1)
        start, commands = address(scratch) if scratch else 0, []
        for module, kernel, blocks, threads, arguments in lowering.grids:
            function = self.stream.device.function(module, kernel)
            packed = pack((self._status, *arguments), start, fault)
            commands.append(Command(function, blocks, threads, packed))
        return Ready(commands, scratch)

    def _run(self, launches: Sequence[Launch]) -> None:
        ready = self.prepare(launches)
        if any(KERNELS[launch.kernel].checks for launch in launches):
            self.unchecked = True
        for commands, _ in ready:
            for command in commands:
                self.stream.launch(command)

    # ---- Faults ----

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """No pass leaves the status word set for the next."""
        with self._own_turn():
            try:
                yield
            except Exception:
                self.raise_fault()  # the first cause: a custom node after it was given garbage
                raise
            finally:
                if self.unchecked:
                    self._clear_status()

    @contextmanager
    def _own_turn(self) -> Iterator[None]:
        """Callers take turns, or one's fault would stop the kernels of another."""
        if self in _turns.get():
            yield
            return
        with self._turn:
            token = _turns.set((*_turns.get(), self))
            try:
                yield
            finally:
                _turns.reset(token)

    def synchronize(self) -> None:
        with self._own_turn():
            if self.unchecked:
                self.raise_fault()
            else:
                self.stream.synchronize()

    def raise_fault(self) -> None:
        """Waits for the status word, if any kernel can have set it."""
        if not self.unchecked:
            return
        fault, value, limit = self.download(self._status).tolist()
        if not fault:
            self.unchecked = False
            return
        self._clear_status()
        what, label = list(self._faults)[fault - 1]
        error = BadIndexError(what, value, limit)
        blame(error, label)
        raise error

    def _clear_status(self) -> None:
        self.stream.zero(address(self._status), self._status.nbytes)
        self.unchecked = False

    # ---- Data ----

    def persistent(self, shape: Shape, dtype: np.dtype) -> Tensor:
        with self._slab.activate():
            tensor = Tensor.of(adapter.import_cupy().empty(shape, dtype))
        self.stream.zero(address(tensor), tensor.nbytes)
        return tensor

    def view(self, tensor: Tensor) -> Any:
        if type(tensor.buffer) is not Owned:
            return Memory.view(self, tensor)
        size = tensor.dtype.itemsize
        start = tensor.buffer.array.data + tensor.offset * size
        strides = tuple([stride * size for stride in tensor.strides])
        return adapter.import_cupy().ndarray(tensor.shape, tensor.dtype, start, strides)

    def takes(self, given: Any) -> bool:
        """Whether `given` is a CuPy array whose work so far comes before this engine's next."""
        slab = self._slab
        return (
            adapter.is_array(given)
            and given.data.device_id == slab.device_id
            and slab.current_stream() == slab.stream
        )

    def as_array(self, given: Any, what: str) -> Any:
        if not adapter.is_array(given):
            return super().as_array(given, what)
        if not self.takes(given):
            raise GraphError(
                f"{what} is a CuPy array, so it must be on GPU {self._slab.device_id}, and the "
                "current stream must be the one that was current when the arena was made"
            )
        check_array(given, what)
        return given

    def write(self, tensor: Tensor, array: Any) -> None:
        if adapter.is_array(array):
            self._write_from_device(tensor, array)
        elif not tensor.contiguous:
            self._copy(tensor, self.upload(array, tensor.dtype, "staging"))
        else:
            staged = np.empty(tensor.shape, tensor.dtype)  # the caller's may be page-locked
            np.copyto(staged, array, casting="unsafe")
            self.stream.upload(address(tensor), staged)

    def download(self, tensor: Tensor) -> np.ndarray:
        if not tensor.contiguous:
            tensor = self._copy(self.empty(*tensor.spec, "staging"), tensor)
        array = np.empty(*tensor.spec)
        self.stream.download(array, address(tensor))
        return array

    def call(
        self,
        function: Callable[..., Sequence[Tensor]],
        ins: Sequence[Any],
        specs: Callable[[], Sequence[Spec]],
        label: str,
        keeps_inputs: bool = False,
    ) -> Sequence[Tensor]:
        with self._slab.activate():  # so that the node's own CuPy calls are in order with ours
            return function(self, *ins)

    def _write_from_device(self, tensor: Tensor, array: Any) -> None:
        memory, buffer = array.data.mem, tensor.buffer
        if memory.ptr < buffer.ptr + buffer.nbytes and buffer.ptr < memory.ptr + memory.size:
            # As in `p.data = p.data.T`: a kernel would read what it has already overwritten.
            staged = self.empty(array.shape, tensor.dtype, "staging")
            self._copy(tensor, self._copy(staged, self._borrow(array)))
        elif (
            array.flags.c_contiguous
            and tensor.contiguous
            and tensor.spec == (array.shape, array.dtype)
        ):
            self.stream.copy(address(tensor), array.data.ptr, array.nbytes)
        else:
            self._copy(tensor, self._borrow(array))

    def _borrow(self, array: Any) -> Tensor:
        if array.dtype not in DTYPES or any(s % array.itemsize for s in array.strides):
            with self._slab.activate():
                array = array.astype(held_as(array.dtype), order="C")
        strides = tuple([stride // array.itemsize for stride in array.strides])
        return Tensor(Owned(array), 0, array.shape, strides, array.dtype)

    def _copy(self, out: Tensor, source: Tensor) -> Tensor:
        dtype = INT64 if source.dtype == BOOL else source.dtype
        self.launch("map", (out,), (source,), (single(None, dtype, (None,)),))
        return out
