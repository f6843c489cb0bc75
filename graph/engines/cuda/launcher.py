"""From launches of the kernel table to the driver's commands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graph.engines.cuda.driver import Command, CudaGraph, Stream
from graph.engines.cuda.launches import LOWERINGS
from graph.engines.cuda.lowering import Lowering, pack
from graph.engines.dtypes import BOOL
from graph.engines.gpu.status import StatusWord
from graph.engines.launch import Launch
from graph.engines.memory import Memory, address
from graph.engines.tensor import Tensor


class Prepared(NamedTuple):
    """The commands of a launch, and the scratch that must live until they are queued."""

    commands: list[Command]
    scratch: Tensor | None


class Commands:
    """The commands of some launches. As a CUDA graph, a single call queues them all."""

    def __init__(self, stream: Stream, prepared: list[Prepared], as_graph: bool) -> None:
        self._stream, self._prepared = stream, prepared
        self._commands = [command for it in prepared for command in it.commands]
        self._graph = None
        if as_graph and self._commands:
            self._graph = CudaGraph(stream.gpu, self._commands)

    def queue(self) -> None:
        if self._graph:
            self._graph.launch(self._stream)
        else:
            for command in self._commands:
                self._stream.launch(command)

    def timed(self) -> list[float]:
        return self._stream.timed([it.commands for it in self._prepared])


class Launcher:
    def __init__(self, memory: Memory, stream: Stream, status: StatusWord) -> None:
        self.memory, self.stream, self.status = memory, stream, status

    def lower(self, launch: Launch) -> Lowering:
        lowering = Lowering(self.stream.gpu.multiprocessors)
        LOWERINGS[launch.kernel](lowering, launch.outs, launch.ins, launch.params)
        return lowering

    def prepare(self, launches: Sequence[Launch], as_graph: bool) -> Commands:
        lowerings = [self.lower(launch) for launch in launches]
        self.stream.gpu.load({grid.module for it in lowerings for grid in it.grids})
        prepared = [self._commands(*pair) for pair in zip(launches, lowerings)]
        return Commands(self.stream, prepared, as_graph)

    def _commands(self, launch: Launch, lowering: Lowering) -> Prepared:
        scratch, fault = launch.scratch, self.status.number(launch)
        if scratch is None and lowering.scratch_bytes:
            scratch = self.memory.empty((lowering.scratch_bytes,), BOOL, "scratch")
        start, commands = 0 if scratch is None else address(scratch), []
        for module, kernel, blocks, threads, arguments in lowering.grids:
            function = self.stream.gpu.function(module, kernel)
            packed = pack((self.status.tensor, *arguments), start, fault)
            commands.append(Command(function, blocks, threads, packed))
        return Prepared(commands, scratch)
