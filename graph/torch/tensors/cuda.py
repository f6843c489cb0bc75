"""Every call that needs a CUDA build of PyTorch. `index` is the number of a GPU."""

from __future__ import annotations

import torch


def current_stream(index: int) -> int:
    """The driver's handle of it. `torch.cuda.current_stream` would make an object at each call."""
    return torch._C._cuda_getCurrentRawStream(index)


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def default_generator(index: int) -> torch.Generator:
    return torch.cuda.default_generators[index]
