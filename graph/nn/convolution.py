"""Convolution layers."""

from __future__ import annotations

from math import prod
from typing import Any

from graph import ops
from graph.core.value import Value
from graph.engines.errors import GraphError
from graph.nn.initialisation import Rng, generator
from graph.nn.module import Module
from graph.ops.arguments import check_count, check_pair


class Conv2d(Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        name: str | None = None,
        dtype: Any = "float32",
        rng: Rng = None,
    ) -> None:
        super().__init__(name, dtype)
        what, rng = name or "Conv2d", generator(rng)
        groups = check_count(groups, f"{what}: groups")
        for field, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            if check_count(channels, f"{what}: {field}") % groups:
                raise GraphError(f"{what}: groups={groups} does not divide {field}={channels}")
        size = check_pair(kernel_size, f"{what}: kernel_size")
        shape = self._shape(out_channels, in_channels // groups, *size)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.weight = self._uniform("weight", shape, prod(shape[1:]), rng)
        self.bias = self._uniform("bias", shape[:1], prod(shape[1:]), rng) if bias else None

    def forward(self, x: Any) -> Value:
        options = self.stride, self.padding, self.dilation, self.groups
        return self._named(ops.conv2d(x, self.weight, self.bias, *options))
