"""The engine's calls of the CUDA driver: modules, launches, events and graphs."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64
from ctypes import c_void_p as handle
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from arena.devices.cuda_driver import DriverContext, release_with
from graph.engines.cuda import compiler
from graph.engines.cuda.compiler import Module

PROTOTYPES: dict[str, tuple[Any, ...]] = {
    **DriverContext.prototypes,
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuModuleLoadData": (POINTER(handle), c_char_p),
    "cuModuleGetFunction": (POINTER(handle), handle, c_char_p),
    "cuLaunchKernel": (handle, *[c_uint] * 7, handle, handle, handle),
    "cuGraphCreate": (POINTER(handle), c_uint),
    "cuGraphAddKernelNode_v2": (POINTER(handle), handle, POINTER(handle), c_size_t, handle),
    "cuGraphAddEventRecordNode": (POINTER(handle), handle, POINTER(handle), c_size_t, handle),
    "cuGraphInstantiateWithFlags": (POINTER(handle), handle, c_uint64),
    "cuGraphDestroy": (handle,),
    "cuGraphUpload": (handle, handle),
    "cuGraphLaunch": (handle, handle),
    "cuGraphExecDestroy": (handle,),
    "cuEventElapsedTime_v2": (POINTER(c_float), handle, handle),
}

# As in cuda.h.
CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE = 1, 2


class _Extra(ctypes.Structure):
    """The `extra` of a launch, which gives the arguments as one buffer, and after it their size."""

    _fields_ = [
        ("pointer_key", c_size_t),
        ("pointer", c_char_p),
        ("size_key", c_size_t),
        ("size_address", c_size_t),
        ("end", c_size_t),
        ("size", c_size_t),
    ]


class CUDA_KERNEL_NODE_PARAMS(ctypes.Structure):
    _fields_ = [
        ("func", handle),
        *[(f"{part}Dim{axis}", c_uint) for part in ("grid", "block") for axis in "XYZ"],
        ("sharedMemBytes", c_uint),
        ("kernelParams", handle),
        ("extra", ctypes.POINTER(_Extra)),
        ("kern", handle),
        ("ctx", handle),
    ]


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
        if missing := [name for name in self.prototypes if not hasattr(library, name)]:
            raise RuntimeError(
                "the cuda engine needs an NVIDIA driver for CUDA 13, and this one lacks "
                f"{missing[0]}: update the driver"
            )
        super().__init__(library, context)
        self._loading = threading.Lock()
        self._modules: dict[Module, handle] = {}
        self._functions: dict[tuple[Module, str], handle] = {}

        ordinal, name_buffer = self.new(c_int, "cuCtxGetDevice"), ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name_buffer, len(name_buffer), ordinal)
        self.name = name_buffer.value.decode()
        self.multiprocessors, major, minor = (
            self.attribute(attribute)
            for attribute in (
                CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.arch = 10 * major + minor

    def load(self, modules: Set[Module]) -> None:
        """Compiles and loads the modules that are new, in parallel: the largest take seconds."""
        if modules <= self._modules.keys():
            return
        with self._loading, ThreadPoolExecutor() as pool:
            new = sorted(modules - self._modules.keys())
            # A pool takes no work once the main thread has ended, as it has in an `atexit` handler.
            each = pool.map if len(new) > 1 and threading.main_thread().is_alive() else map
            images = each(lambda it: compiler.binary(compiler.source(it), self.arch), new)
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
    """A CUDA stream, which runs its launches in order. Only `timed` waits for them."""

    def __init__(self, gpu: Gpu, pointer: int) -> None:
        self.gpu, self.pointer = gpu, pointer

    def launch(self, command: Command) -> None:
        function, blocks, threads, arguments = command
        geometry, extra = (blocks, 1, 1, threads, 1, 1), byref(_extra(arguments))
        self.gpu.call("cuLaunchKernel", function, *geometry, 0, self.pointer, None, extra)

    def timed(self, groups: Sequence[Sequence[Command]]) -> list[float]:
        """Runs the commands, and returns the seconds that the GPU took over each group. They run as
        one graph, or the GPU would wait for the host between small kernels."""
        gpu, events, nodes = self.gpu, [], list[Command | handle]()
        with ExitStack() as cleanup:
            for group in ((), *groups):
                events.append(gpu.new(handle, "cuEventCreate", 0))
                cleanup.callback(gpu.call, "cuEventDestroy_v2", events[-1])
                nodes += *group, events[-1]
            graph = CudaGraph(gpu, nodes)
            graph.upload(self)
            graph.launch(self)
            gpu.call("cuStreamSynchronize", self.pointer)
            spans = [gpu.new(c_float, "cuEventElapsedTime_v2", *pair) for pair in pairwise(events)]
            del graph  # before the events that it records
        return [milliseconds.value / 1e3 for milliseconds in spans]


class CudaGraph:
    """A chain of commands and of events to record, which a single call launches.

    It is built node by node. A capture would fail if any thread waited for the device meanwhile."""

    def __init__(self, gpu: Gpu, nodes: Sequence[Command | handle]) -> None:
        graph, last = gpu.new(handle, "cuGraphCreate", 0), None
        try:
            for node in nodes:
                after = (None, 0) if last is None else (byref(last), 1)
                if isinstance(node, Command):
                    params = byref(_node_params(node))
                    last = gpu.new(handle, "cuGraphAddKernelNode_v2", graph, *after, params)
                else:
                    last = gpu.new(handle, "cuGraphAddEventRecordNode", graph, *after, node)
            self._executable = gpu.new(handle, "cuGraphInstantiateWithFlags", graph, 0)
            release_with(self, gpu.call, "cuGraphExecDestroy", self._executable)
        finally:
            gpu.call("cuGraphDestroy", graph)

    def upload(self, stream: Stream) -> None:
        """Does ahead of time what would slow its first launch."""
        stream.gpu.call("cuGraphUpload", self._executable, stream.pointer)

    def launch(self, stream: Stream) -> None:
        stream.gpu.call("cuGraphLaunch", self._executable, stream.pointer)


def _extra(arguments: bytes) -> _Extra:
    extra = _Extra(CU_LAUNCH_PARAM_BUFFER_POINTER, arguments, CU_LAUNCH_PARAM_BUFFER_SIZE)
    extra.size_address, extra.size = ctypes.addressof(extra) + _Extra.size.offset, len(arguments)
    return extra


def _node_params(command: Command) -> CUDA_KERNEL_NODE_PARAMS:
    function, blocks, threads, arguments = command
    extra = ctypes.pointer(_extra(arguments))
    return CUDA_KERNEL_NODE_PARAMS(function, blocks, 1, 1, threads, 1, 1, extra=extra)
