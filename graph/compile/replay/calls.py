"""The calls that a replay makes out to Python: custom nodes, and engines other than the native.

Each takes the run's frame, its arrays and its results as its last three arguments.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graph.engines.base import Counter, Engine, Replay
from graph.engines.errors import GraphError
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Owned, Tensor

Registers = Mapping[Any, int]
Frame = list[Any]


class UnexpectedResults(Exception):
    """A custom node's forward gave other shapes or dtypes than when it was recorded."""

    def __init__(self, call: Launch, results: Sequence[Tensor]) -> None:
        super().__init__(call.label)
        self.call, self.results = call, list(results)


def bind(t: Any, registers: Registers, frame: Frame) -> Any:
    """An operand as it is in this run."""
    if not isinstance(t, Tensor) or t.buffer not in registers:
        return t
    held = frame[registers[t.buffer]]
    if type(held) is int:  # the address of the caller's own memory
        held = Owned(np.ctypeslib.as_array((ctypes.c_byte * t.buffer.nbytes).from_address(held)))
    return Tensor(held, t.offset, t.shape, t.strides, t.dtype)


def bind_launch(it: Launch, registers: Registers, frame: Frame) -> Launch:
    outs = [bind(t, registers, frame) for t in it.outs]
    return it.with_operands(outs, [bind(t, registers, frame) for t in it.ins])


def run_as_pass(
    engine: Engine, run: Callable[..., list[Any]], frame: Frame, arrays: tuple[Any, ...]
) -> list[Any]:
    with engine.one_pass():
        return run(frame, arrays)


def launch(engine: Engine, registers: Registers, it: Launch, frame: Frame, *_: Any) -> None:
    outs = [bind(t, registers, frame) for t in it.outs]
    engine.launch(it.kernel, outs, [bind(t, registers, frame) for t in it.ins], it.params)


def commit(
    engine: Engine,
    registers: Registers,
    launches: Sequence[Launch],
    counters: Sequence[Counter],
    frame: Frame,
    *_: Any,
) -> None:
    engine.commit([bind_launch(it, registers, frame) for it in launches], counters)


def synchronize(engine: Engine, *_: Any) -> None:
    engine.synchronize()


def replay(launches: Replay, *_: Any) -> None:
    launches.run()


def load(
    engine: Engine, registers: Registers, position: int, t: Tensor, frame: Frame, *run: Any
) -> None:
    engine.memory.write(bind(t, registers, frame), run[0][position])


def reserve(engine: Engine, tensors: Sequence[Tensor], frame: Frame, *run: Any) -> None:
    """Makes the arrays that `store` will fill, since that must not fail after an update."""
    run[1][:] = [engine.memory.new_result(*t.spec) for t in tensors]


def store(
    engine: Engine,
    registers: Registers,
    tensors: Sequence[Tensor],
    after: Replay | None,
    frame: Frame,
    *run: Any,
) -> None:
    engine.fetch([(array, bind(t, registers, frame)) for array, t in zip(run[1], tensors)], after)


class HostCall:
    """Runs the Python of a launch. Its results are copied to the workspace or, where buffers are
    leased, become the blocks of its outputs."""

    def __init__(self, engine: Engine, registers: Registers, it: Launch) -> None:
        self._engine, self._registers, self._it = engine, registers, it

    def __call__(self, frame: Frame, *_: Any) -> None:
        engine, memory, it, registers = self._engine, self._engine.memory, self._it, self._registers
        assert it.function is not None
        ins = [bind(t, registers, frame) for t in it.ins] if registers else it.ins
        if it.params[0]:  # it keeps its inputs
            ins = [
                self._copy(t) if self._is_borrowed(of, frame) else t for t, of in zip(ins, it.ins)
            ]
        results = engine.call(it.function, ins, list, it.label)
        for out, result in zip(it.outs, results):
            if result.spec != out.spec:
                raise self._mismatch(out, result, results)
        for out, result in zip(it.outs, results):
            if not registers:
                memory.write(out, memory.view(result))
            elif result.offset == 0 and result.contiguous:
                frame[registers[out.buffer]] = result.buffer
            else:
                frame[registers[out.buffer]] = self._copy(result).buffer

    def _is_borrowed(self, t: Any, frame: Frame) -> bool:
        """Whether it lies in a workspace, which is reused, or in memory that the caller owns."""
        if not isinstance(t, Tensor):
            return False
        registers = self._registers
        return not registers or (t.buffer in registers and type(frame[registers[t.buffer]]) is int)

    def _copy(self, t: Tensor) -> Tensor:
        return self._engine.memory.upload(self._engine.memory.view(t), label=self._it.label)

    def _mismatch(self, out: Tensor, result: Tensor, results: Sequence[Tensor]) -> Exception:
        gave, planned = f"{result.shape} {result.dtype}", f"{out.shape} {out.dtype}"
        if not self._registers:
            return GraphError(f"forward gave {gave}, but infer promised {planned}")
        if self._it.phase is Phase.FORWARD:
            return UnexpectedResults(self._it, results)
        return GraphError(
            f"forward gave {gave} when its checkpoint ran again, but {planned} the first time"
        )
