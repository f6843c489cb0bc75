"""The engine's calls of the CUDA driver: modules, launches, events and graphs."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64
from ctypes import c_void_p as handle
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from arena.devices.cuda_driver import DriverContext
from graph.engines.cuda import compiler
from graph.engines.cuda.compiler import Module

PROTOTYPES: dict[str, tuple[Any, ...]] = {
    **DriverContext.prototypes,
    "cuCtxGetDevice": (POINTER(c_int),),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuModuleLoadData": (POINTER(handle), c_char_p),
    "cuModuleGetFunction": (POINTER(handle), handle, c_char_p),
    "cuLaunchKernel": (handle, *[c_uint] * 7, handle, POINTER(handle), POINTER(handle)),
    "cuStreamCreate": (POINTER(handle), c_uint),
    "cuStreamDestroy_v2": (handle,),
    "cuStreamBeginCapture_v2": (handle, c_int),
    "cuStreamEndCapture": (handle, POINTER(handle)),
    "cuGraphInstantiateWithFlags": (POINTER(handle), handle, c_uint64),
    "cuGraphDestroy": (handle,),
    "cuGraphLaunch": (handle, handle),
    "cuGraphExecDestroy": (handle,),
    "cuEventCreate": (POINTER(handle), c_uint),
    "cuEventRecord": (handle, handle),
    "cuEventElapsedTime": (POINTER(c_float), handle, handle),
    "cuEventDestroy_v2": (handle,),
}

# As in cuda.h.
CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_STREAM_NON_BLOCKING = 1
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_LAUNCH_PARAM_END, CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE = 0, 1, 2


class Command(NamedTuple):
    """One kernel launch, as the driver takes it."""

    function: handle
    blocks: int
    threads: int
    arguments: bytes


class Gpu(DriverContext):
    """A GPU's context, and the modules that are loaded in it."""

    prototypes = PROTOTYPES

    def __init__(self, library: ctypes.CDLL, context: int) -> None:
        super().__init__(library, context)
        self._loading = threading.Lock()
        self._modules: dict[Module, handle] = {}
        self._functions: dict[tuple[Module, str], handle] = {}

        ordinal, name_buffer = self.new(c_int, "cuCtxGetDevice"), ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name_buffer, len(name_buffer), ordinal)
        self.name = name_buffer.value.decode()
        self.multiprocessors, major, minor = (
            self.new(c_int, "cuDeviceGetAttribute", attribute, ordinal).value
            for attribute in (
                CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.arch = 10 * major + minor

    def load(self, modules: Set[Module]) -> None:
        """Compiles those that are new, side by side: the largest take seconds each."""
        if modules <= self._modules.keys():
            return
        with self._loading, ThreadPoolExecutor() as pool:
            new = sorted(modules - self._modules.keys())
            images = pool.map(lambda it: compiler.binary(compiler.source(it), self.arch), new)
            for module, image in zip(new, images):
                self._modules[module] = self.new(handle, "cuModuleLoadData", image)

    def function(self, module: Module, kernel: str) -> handle:
        """A kernel of a module that is loaded."""
        key = module, kernel
        if key not in self._functions:
            loaded, name = self._modules[module], kernel.encode()
            self._functions[key] = self.new(handle, "cuModuleGetFunction", loaded, name)
        return self._functions[key]


gpu_of = cache(Gpu)


class Stream:
    """Launches in one order. Only `timed` waits for them."""

    def __init__(self, gpu: Gpu, pointer: int) -> None:
        self.gpu, self.pointer = gpu, pointer

    def launch(self, command: Command) -> None:
        function, blocks, threads, arguments = command
        buffer, size = ctypes.create_string_buffer(arguments), c_size_t(len(arguments))
        extra = (handle * 5)(
            CU_LAUNCH_PARAM_BUFFER_POINTER,
            ctypes.addressof(buffer),
            CU_LAUNCH_PARAM_BUFFER_SIZE,
            ctypes.addressof(size),
            CU_LAUNCH_PARAM_END,
        )
        geometry = blocks, 1, 1, threads, 1, 1
        self.gpu.call("cuLaunchKernel", function, *geometry, 0, self.pointer, None, extra)

    def timed(self, groups: Sequence[Sequence[Command]]) -> list[float]:
        """Runs the commands, and returns the seconds that the GPU took over each group."""
        gpu, events = self.gpu, []
        with ExitStack() as cleanup:
            for group in ((), *groups):
                events.append(gpu.new(handle, "cuEventCreate", 0))
                cleanup.callback(gpu.call, "cuEventDestroy_v2", events[-1])
                for command in group:
                    self.launch(command)
                gpu.call("cuEventRecord", events[-1], self.pointer)
            gpu.call("cuStreamSynchronize", self.pointer)
            spans = [gpu.new(c_float, "cuEventElapsedTime", *pair) for pair in pairwise(events)]
        return [milliseconds.value / 1e3 for milliseconds in spans]


class CapturedGraph:
    """Commands as one CUDA graph, which a single call launches."""

    def __init__(self, gpu: Gpu, commands: Sequence[Command]) -> None:
        # The default stream cannot be captured, and the arena's may get a poison fill from any
        # thread at any time. So the capture has a stream of its own, on which nothing ever runs.
        with ExitStack() as cleanup:
            stream = gpu.new(handle, "cuStreamCreate", CU_STREAM_NON_BLOCKING)
            cleanup.callback(gpu.call, "cuStreamDestroy_v2", stream)
            graph = handle()
            gpu.call("cuStreamBeginCapture_v2", stream, CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                for command in commands:
                    Stream(gpu, stream.value).launch(command)
            finally:
                gpu.call("cuStreamEndCapture", stream, byref(graph))
                cleanup.callback(gpu.call, "cuGraphDestroy", graph)
            self._executable = gpu.new(handle, "cuGraphInstantiateWithFlags", graph, 0)
        weakref.finalize(self, gpu.call, "cuGraphExecDestroy", self._executable).atexit = False

    def launch(self, stream: Stream) -> None:
        stream.gpu.call("cuGraphLaunch", self._executable, stream.pointer)
