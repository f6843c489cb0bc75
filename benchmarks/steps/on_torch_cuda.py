"""The workloads in PyTorch on a GPU: eager, or with the whole step captured as a CUDA graph."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from steps import on_torch
from steps.models import Lstm
from steps.workloads import BETAS, EPS, LR, WEIGHT_DECAY, Contender, Workload

DEVICE = "cuda"
Step = Callable[[Any, Any], Any]


class _CapturedStep:
    """The first call is the warm-up that a capture needs. The capture itself runs nothing, so the
    weights take as many steps as there were calls."""

    def __init__(self, step: Step, optimizer: Any) -> None:
        self._step, self._optimizer = step, optimizer
        self._graph: Any = None
        self.memory: dict[str, int] = {}

    def __call__(self, x: Any, y: Any) -> Any:
        if self._graph is None:
            return self._capture(x, y)
        self._x.copy_(x)
        self._y.copy_(y)
        self._graph.replay()
        return self._loss

    def _capture(self, x: Any, y: Any) -> Any:
        self._x, self._y = x.clone(), y.clone()
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            first = self._step(self._x, self._y)
        torch.cuda.synchronize()
        with _peak(self._optimizer) as self.memory, torch.cuda.graph(self._graph, stream=stream):
            self._loss = self._step(self._x, self._y)
        return first


@contextmanager
def _peak(optimizer: Any) -> Iterator[dict[str, int]]:
    """The most bytes that a step inside allocates at once, beyond weights and optimizer state."""
    optimizer.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before, memory = torch.cuda.memory_allocated(), {"peak": 0}
    yield memory
    memory["peak"] = torch.cuda.max_memory_allocated() - before


def _in_one_buffer(model: Lstm, w: Mapping[str, Any]) -> dict[str, Any]:
    """The LSTM's weights as `torch.nn.LSTM` lays them out. cuDNN would else copy them each step."""
    module, laid_out = torch.nn.LSTM(model.width, model.width, model.layers).to(DEVICE), {}
    for name, weight in module.named_parameters():
        kind, source, layer = name.split("_")  # as in weight_ih_l0
        key = f"{layer[1:]}.{source}.{kind}"
        weight.detach().copy_(w[key].detach())
        laid_out[key] = weight
    return laid_out


def build(
    workload: Workload, weights: Mapping[str, np.ndarray], compiled: bool, tf32: bool = False
) -> Contender:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32

    def put(array: np.ndarray) -> Any:
        # Tensor cores want the channels last, and cuDNN's float32 kernels want them first.
        return (on_torch.put(array) if tf32 else torch.from_numpy(array)).to(DEVICE, copy=True)

    w = {name: put(x).requires_grad_() for name, x in weights.items()}
    if isinstance(workload.model, Lstm):
        w |= _in_one_buffer(workload.model, w)
    forward = on_torch.forward_of(workload, w)
    optimizer = torch.optim.AdamW(
        w.values(), LR, BETAS, EPS, WEIGHT_DECAY, fused=True, capturable=compiled
    )

    def step(x: Any, y: Any) -> Any:
        optimizer.zero_grad()
        loss = forward(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def read(loss: Any) -> np.ndarray:
        return np.array(loss.item(), "float32")

    def memory(x: Any, y: Any) -> dict[str, int]:
        with _peak(optimizer) as found:
            step(x, y)
        return found

    def profile(x: Any, y: Any) -> str:
        with torch.profiler.profile() as profiler:
            read(step(x, y))
        return profiler.key_averages().table("self_device_time_total", 40, max_name_column_width=90)

    if compiled:
        captured = _CapturedStep(step, optimizer)
        return Contender(captured, put, read, lambda x, y: captured.memory)
    return Contender(step, put, read, memory, profile)
