"""Convolution layers. Channels come just before the spatial axes."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, ClassVar

from graph import ops
from graph.core.value import Value
from graph.engines.errors import GraphError
from graph.nn.initialisation import Rng, generator
from graph.nn.module import Module
from graph.nn.signatures import also_takes
from graph.ops.arguments import check_choice, check_count, check_sizes

_PAD_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Convolution(Module):
    _axes: ClassVar[int]
    _function: ClassVar[Callable[..., Value]]
    _shown: tuple[str, ...] = (
        *("in_channels", "out_channels", "kernel_size"),
        *("stride", "padding", "dilation", "groups", "bias"),
    )

    @property
    def _what(self) -> str:
        return self.name or type(self).__name__

    def _make_weights(
        self, channels: tuple[int, int], size: Any, groups: int, bias: bool, rng: Rng
    ) -> None:
        what, rng = self._what, generator(rng)
        self.groups = check_count(groups, f"{what}: groups")
        for field, count in zip(("in_channels", "out_channels"), channels):
            if check_count(count, f"{what}: {field}") % self.groups:
                raise GraphError(f"{what}: groups={groups} does not divide {field}={count}")
        self.in_channels, self.out_channels = map(int, channels)
        self.kernel_size = check_sizes(size, self._axes, f"{what}: kernel_size")
        rows, columns = channels if isinstance(self, _Transposed) else channels[::-1]
        shape = self._shape(rows, columns // self.groups, *self.kernel_size)
        fan_in = prod(shape[1:])
        self.weight = self._uniform("weight", shape, fan_in, rng)
        self.bias = self._uniform("bias", (self.out_channels,), fan_in, rng) if bias else None


class _Direct(_Convolution):
    _shown = (*_Convolution._shown, "padding_mode")

    @also_takes("padding_mode")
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
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(name, dtype)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.padding_mode = check_choice(padding_mode, _PAD_MODES, f"{self._what}: padding_mode")
        self._make_weights((in_channels, out_channels), kernel_size, groups, bias, rng)

    def forward(self, x: Any) -> Value:
        padding = self.padding
        if self.padding_mode != "zeros":
            x, padding = ops.pad(x, self._pad_widths(), _PAD_MODES[self.padding_mode]), 0
        options = self.stride, padding, self.dilation, self.groups
        return self._named(type(self)._function(x, self.weight, self.bias, *options))

    def _pad_widths(self) -> dict[int, tuple[int, int]]:
        """What goes before and after each spatial axis."""

        def sizes(field: str, given: Any, least: int = 1) -> tuple[int, ...]:
            return check_sizes(given, self._axes, f"{self._what}: {field}", least)

        word = self.padding if isinstance(self.padding, str) else None
        if word != "same":
            totals = [2 * n for n in sizes("padding", 0 if word == "valid" else self.padding, 0)]
        elif max(sizes("stride", self.stride)) == 1:
            totals = [
                (k - 1) * d for k, d in zip(self.kernel_size, sizes("dilation", self.dilation))
            ]
        else:
            raise GraphError(f"{self._what}: padding='same' needs a stride of 1, not {self.stride}")
        return {axis: (n // 2, n - n // 2) for axis, n in enumerate(totals, -self._axes)}


class _Transposed(_Convolution):
    _shown = (*_Convolution._shown, "output_padding")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        *,
        name: str | None = None,
        dtype: Any = "float32",
        rng: Rng = None,
    ) -> None:
        super().__init__(name, dtype)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.output_padding = output_padding
        self._make_weights((in_channels, out_channels), kernel_size, groups, bias, rng)

    def forward(self, x: Any) -> Value:
        options = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return self._named(type(self)._function(x, self.weight, self.bias, *options))


class Conv1d(_Direct):
    _axes, _function = 1, ops.conv1d


class Conv2d(_Direct):
    _axes, _function = 2, ops.conv2d


class ConvTranspose1d(_Transposed):
    _axes, _function = 1, ops.conv_transpose1d


class ConvTranspose2d(_Transposed):
    _axes, _function = 2, ops.conv_transpose2d
