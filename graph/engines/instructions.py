"""The instructions of the C replay, which every recorded pass runs on, whatever its engine.

A run has a frame: a list whose entries, the registers, hold the buffers that have no fixed address.
It takes a tuple of arrays and returns a list of results. An instruction is a tuple:

    (LAUNCH, kernel id, outs, ins, params, scratch, scratch bytes[, threads, isa])   runs a kernel
    (LEASE, register, nbytes, label)      fills the register from `arena.lease`, if it is empty
    (BIND, register)                      reads the buffer, or the address, that Python put there
    (FREE, register)                      empties the register, which frees a leased block
    (PIN, saver key, label, registers)    adds `arena.hold` of each to that saver's set
    (UNPIN, saver key)                    drops the set
    (LOAD or STORE, position, tensor, shape, strides, dtype, contiguous)   copies an array in or out
    (CALL, function)                      calls `function(frame, arrays, results)`
    (COUNT, counter)                      adds one
    (LOOP, body, count, ports, frames, nbytes, label)   runs a replay of launches `count` times
    (POLL,)                               lets signal handlers run between the launches that follow
    (COMMIT,)                             ends that, and is a transaction's `begin_commit`

A loop has a port for each register of its body: (tensor, item size, bytes from one iteration's
address to the next). If `frames` is not None, one port has no tensor, and `frames()` gives a list
of (pin, block). With `nbytes`, each iteration leases and pins that port's block and appends it.
Without, each takes the last block and then drops it.

Consecutive launches run without the GIL, and so do loops with no frames. Those of them that are
independent and use no register may overlap. Without POLL, only LEASE, CALL, COMMIT and a loop that
leases can meet a Ctrl-C.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from graph.engines import _kernels
from graph.engines.errors import BadIndexError, blame
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor

Instruction = tuple[Any, ...]
call_signature = _kernels.Replay.signature
ISA_NUMBERS = {None: None} | {name: number for number, name in enumerate(_kernels.ISAS)}

_OPCODES = _kernels.Replay.opcodes().split()
LAUNCH, LEASE, BIND, FREE = map(_OPCODES.index, ("LAUNCH", "LEASE", "BIND", "FREE"))
PIN, UNPIN, LOAD, STORE = map(_OPCODES.index, ("PIN", "UNPIN", "LOAD", "STORE"))
CALL, COUNT, LOOP = map(_OPCODES.index, ("CALL", "COUNT", "LOOP"))
POLL, COMMIT = map(_OPCODES.index, ("POLL", "COMMIT"))


class Assembler:
    """Collects instructions, each with the launch that an error in it is to be blamed on."""

    def __init__(self) -> None:
        self._code: list[Instruction] = []
        self._culprits: list[Launch | None] = []

    def add(self, *instruction: Any, culprit: Launch | None = None) -> None:
        self._code.append(instruction)
        self._culprits.append(culprit)

    def launch(self, it: Launch) -> None:
        scratch = (None, 0) if it.scratch is None else (it.scratch, it.scratch.nbytes)
        call = KERNELS[it.kernel].id, it.outs, it.ins, it.params
        machine = (it.machine[0], ISA_NUMBERS[it.machine[1]]) if it.machine else ()
        self.add(LAUNCH, *call, *scratch, *machine, culprit=it)

    def transfer(self, opcode: int, position: int, t: Tensor) -> None:
        self.add(opcode, position, t, t.shape, t.strides, t.dtype, t.contiguous)

    def finish(
        self,
        threads: int,
        isa: str | None,
        registers: dict[Any, int] | None = None,
        results: int = 0,
        arena: Any = None,
        saved_sets: dict[Any, Any] | None = None,
        saved_set_type: type | None = None,
    ) -> _kernels.Replay:
        """`registers` gives the register of each buffer that has no address yet."""
        return _kernels.Replay(
            tuple(self._code),
            registers or {},
            results,
            threads,
            ISA_NUMBERS[isa],
            partial(_explain, self._culprits),
            arena and arena.lease,
            arena and arena.hold,
            {} if saved_sets is None else saved_sets,
            saved_set_type,
        )


def _explain(culprits: Sequence[Launch | None], position: int, cause: Any) -> BaseException:
    """`cause` is an exception, or the (value, limit) of a bad index."""
    if (it := culprits[position]) is None:
        return cause
    error = BadIndexError(KERNELS[it.kernel].checks, *cause) if isinstance(cause, tuple) else cause
    blame(error, it.culprit)
    return error
