"""Pooling layers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from graph import ops
from graph.core.value import Value
from graph.nn.module import Module


@dataclass(eq=False)
class _MaxPool(Module):
    _function: ClassVar[Callable[..., Value]]
    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    _: KW_ONLY  # PyTorch has return_indices in this place
    ceil_mode: bool = False

    def forward(self, x: Any) -> Value:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return type(self)._function(x, *window, self.ceil_mode)


class MaxPool1d(_MaxPool):
    _function = ops.max_pool1d


class MaxPool2d(_MaxPool):
    _function = ops.max_pool2d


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
