"""The workloads in PyTorch on a GPU: eager, or with the whole step captured as a CUDA graph."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from steps import on_torch
from steps.workloads import BETAS, EPS, LR, WEIGHT_DECAY, Contender, Workload

if not torch.cuda.is_available():
    raise SystemExit(f"PyTorch {torch.__version__} sees no GPU: this needs a CUDA build of it")
torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False  # it would keep 10 of float32's 23 bits

Step = Callable[[Any, Any], Any]


def _put(array: np.ndarray) -> Any:
    return on_torch.put(array).cuda()


def _captured(step: Step) -> Step:
    """The first call is the warm-up that a capture needs. The capture itself runs nothing, so the
    weights take as many steps as there were calls."""
    recording = torch.cuda.CUDAGraph()
    slots: list[Any] = []

    def replay(x: Any, y: Any) -> Any:
        if slots:
            slots[0].copy_(x)
            slots[1].copy_(y)
            recording.replay()
            return slots[2]
        slots.extend([x.clone(), y.clone()])
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            first = step(*slots)
        torch.cuda.synchronize()
        with torch.cuda.graph(recording):
            slots.append(step(*slots))
        return first

    return replay


def build(workload: Workload, weights: Mapping[str, np.ndarray], compiled: bool) -> Contender:
    w = {name: _put(x).requires_grad_() for name, x in weights.items()}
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

    return Contender(_captured(step) if compiled else step, _put, lambda loss: loss.cpu().numpy())
