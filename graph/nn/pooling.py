"""Pooling layers."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from graph import ops
from graph.core.value import Value
from graph.nn.module import Module


@dataclass(eq=False)
class MaxPool2d(Module):
    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    _: KW_ONLY  # PyTorch has return_indices in this place
    ceil_mode: bool = False

    def forward(self, x: Any) -> Value:
        return ops.max_pool2d(x, **self._fields())


@dataclass(eq=False)
class AvgPool2d(Module):
    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    def forward(self, x: Any) -> Value:
        return ops.avg_pool2d(x, **self._fields())


@dataclass(eq=False)
class AdaptiveAvgPool2d(Module):
    output_size: Any

    def forward(self, x: Any) -> Value:
        return ops.adaptive_avg_pool2d(x, self.output_size)
