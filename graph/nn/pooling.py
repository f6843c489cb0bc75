"""Pooling layers."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from graph import ops
from graph.core.value import Value
from graph.nn.module import Module


@dataclass(eq=False)
class MaxPool1d(Module):
    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    _: KW_ONLY  # PyTorch has return_indices in this place
    ceil_mode: bool = False

    def forward(self, x: Any) -> Value:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return ops.max_pool1d(x, *window, self.ceil_mode)


@dataclass(eq=False)
class MaxPool2d(Module):
    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    _: KW_ONLY
    ceil_mode: bool = False

    def forward(self, x: Any) -> Value:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return ops.max_pool2d(x, *window, self.ceil_mode)


@dataclass(eq=False)
class AvgPool1d(Module):
    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    ceil_mode: bool = False
    count_include_pad: bool = True

    def forward(self, x: Any) -> Value:
        window = self.kernel_size, self.stride, self.padding
        return ops.avg_pool1d(x, *window, self.ceil_mode, self.count_include_pad)


@dataclass(eq=False)
class AvgPool2d(Module):
    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    def forward(self, x: Any) -> Value:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return ops.avg_pool2d(x, *window, self.count_include_pad, self.divisor_override)


@dataclass(eq=False)
class AdaptiveAvgPool1d(Module):
    output_size: Any

    def forward(self, x: Any) -> Value:
        return ops.adaptive_avg_pool1d(x, self.output_size)


@dataclass(eq=False)
class AdaptiveAvgPool2d(Module):
    output_size: Any

    def forward(self, x: Any) -> Value:
        return ops.adaptive_avg_pool2d(x, self.output_size)
