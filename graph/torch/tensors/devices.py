"""The engine for a device of PyTorch's, and the order between that engine's work and PyTorch's.

An engine keeps one stream, which is PyTorch's default one unless CuPy was told otherwise. While
another is current in PyTorch, the two take turns: each waits on the GPU for what the other has
queued. So a step reads what was queued before it, and whatever is queued after it, even in memory
that PyTorch's allocator has handed out again, comes after its last kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from arena import Arena
from arena.devices import Device
from arena.devices.cuda import CudaDevice
from graph.engines.base import Engine
from graph.engines.cuda import CudaEngine
from graph.engines.native import NativeEngine
from graph.engines.tensor import Shape
from graph.torch.errors import Refused
from graph.torch.tensors import cuda
from graph.torch.tensors.arrays import array_of
from graph.torch.tensors.dtypes import CPU, torch_dtype


def engine_for(device: torch.device) -> Engine:
    """Its results lie in memory that PyTorch can take over: see `result_tensor`."""
    if device == CPU:
        return NativeEngine(Arena())
    engine = CudaEngine(Arena(device=str(device)))
    engine.memory.new_result = partial(_new_result, engine.memory.device)
    return engine


def torch_device(device: Device) -> torch.device:
    return torch.device("cuda", device.index) if isinstance(device, CudaDevice) else CPU


@contextmanager
def forked_generators(devices: Iterable[torch.device]) -> Iterator[list[torch.Generator]]:
    """The default generators of the CPU and of these devices, which then go back to their state."""
    generators = [torch.default_generator]
    generators += [cuda.default_generator(it.index) for it in devices if it != CPU]
    states = [it.get_state() for it in generators]
    try:
        yield generators
    finally:
        for generator, state in zip(generators, states):
            generator.set_state(state)


def wait_for_pytorch(device: Device) -> None:
    """The device's later work comes after all that is queued on PyTorch's current stream. Call it
    before using memory that PyTorch has written, or has only just allocated."""
    if isinstance(device, CudaDevice) and (theirs := _other_stream(device)) is not None:
        device.order(theirs, device.stream)


def make_pytorch_wait(device: Device) -> None:
    """PyTorch's later work comes after all that is queued on the device's stream. Call it before
    PyTorch reads, writes or frees memory that the device uses."""
    if isinstance(device, CudaDevice) and (theirs := _other_stream(device)) is not None:
        device.order(device.stream, theirs)


def in_order(device: Device, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with the work that it gives the device placed in PyTorch's current stream."""

    def ordered(*args: Any, **kwargs: Any) -> Any:
        wait_for_pytorch(device)
        try:
            with device.activate():  # or CuPy's current stream would have a say
                return function(*args, **kwargs)
        finally:
            make_pytorch_wait(device)

    return function if device.host_visible else ordered


def _other_stream(device: CudaDevice) -> int | None:
    if (stream := cuda.current_stream(device.index)) == device.stream:
        return None
    if cuda.is_capturing():
        raise Refused(
            "a compiled step cannot be captured by torch.cuda.graph: it is a CUDA graph already, "
            "so call it outside the capture"
        )
    return stream


def _new_result(device: Device, shape: Shape, dtype: np.dtype) -> Any:
    t = torch.empty(shape, dtype=torch_dtype(dtype), device=torch_device(device))
    wait_for_pytorch(device)
    return array_of(t)
