"""From launches of the kernel table to the driver's commands. The engine and its replays use it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graph.engines.cuda.driver import Command, Stream
from graph.engines.cuda.launches import LOWERINGS
from graph.engines.cuda.lowering import Lowering, pack
from graph.engines.cuda.status import StatusWord
from graph.engines.dtypes import BOOL
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch
from graph.engines.memory import Memory, address
from graph.engines.tensor import Tensor


class Prepared(NamedTuple):
    """The commands of a launch, and the scratch that must live until they are queued."""

    commands: list[Command]
    scratch: Tensor | None


def checks_indices(launches: Sequence[Launch]) -> bool:
    """Whether any of them can set the status word."""
    return any(KERNELS[launch.kernel].checks for launch in launches)


class Launcher:
    def __init__(self, memory: Memory, stream: Stream) -> None:
        self.memory, self.stream = memory, stream
        self.status = StatusWord(memory)

    def lower(self, launch: Launch) -> Lowering:
        lowering = Lowering(self.stream.gpu.multiprocessors)
        LOWERINGS[launch.kernel](lowering, launch.outs, launch.ins, launch.params)
        return lowering

    def prepare(self, launches: Sequence[Launch]) -> list[Prepared]:
        """Does all that can fail, compiling and allocating, before anything runs."""
        lowerings = [self.lower(launch) for launch in launches]
        self.stream.gpu.load({grid.module for it in lowerings for grid in it.grids})
        return [self._commands(*pair) for pair in zip(launches, lowerings)]

    def run(self, launches: Sequence[Launch]) -> None:
        """Queues the launches, and does not wait. The caller has locked the status word."""
        prepared = self.prepare(launches)
        self.status.unchecked |= checks_indices(launches)
        for commands, _ in prepared:
            for command in commands:
                self.stream.launch(command)

    def _commands(self, launch: Launch, lowering: Lowering) -> Prepared:
        scratch, fault = launch.scratch, 0
        if scratch is None and lowering.scratch_bytes:
            scratch = self.memory.empty((lowering.scratch_bytes,), BOOL, "scratch")
        if what := KERNELS[launch.kernel].checks:
            fault = self.status.number(what, launch.label or launch.kernel)
        start, commands = 0 if scratch is None else address(scratch), []
        for module, kernel, blocks, threads, arguments in lowering.grids:
            function = self.stream.gpu.function(module, kernel)
            packed = pack((self.status.tensor, *arguments), start, fault)
            commands.append(Command(function, blocks, threads, packed))
        return Prepared(commands, scratch)
