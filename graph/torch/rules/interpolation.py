"""Resizing. The `scales` set the spacing of the samples, and the result sets their count."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import ceil, pi
from typing import Any

import numpy as np

from graph import ops
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.value import Value
from graph.engines.dtypes import widened
from graph.engines.native.functions import evaluate
from graph.ops.interpolation import Interpolate
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.lower.table import rule
from graph.torch.rules.linear import require_floats


def _resize(
    method: Any,
    x: Operand,
    output_size: list[int] | None,
    result: Var,
    align_corners: bool = False,
    scale_factors: list[float] | None = None,
    scales: float | None = None,
    scales_d: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Value:
    require_floats(x)
    named = [scales] if x.ndim == 3 else [scales_d, scales_h, scales_w][5 - x.ndim :]
    given = [it if it and it > 0 else None for it in scale_factors or named]
    return method(x, result.shape[2:], given, align_corners)


def _fused(mode: str, x: Operand, sizes: Any, scales: list[Any], align_corners: bool) -> Value:
    factors = [it or new / old for it, old, new in zip(scales, x.shape[2:], sizes)]
    return apply(Interpolate(mode, factors if any(scales) else [], align_corners), x, *sizes)


def _nearest_exact(x: Operand, sizes: Any, scales: list[Any], align_corners: bool) -> Value:
    y: Value = x
    for axis, (old, new, scale) in enumerate(zip(x.shape[2:], sizes, scales), 2):
        # PyTorch rounds to float32 here whatever the dtype, which decides some indices.
        spacing = np.float32(1 / scale if scale else old / new)
        at = ((np.arange(new) + 0.5) * spacing).astype(np.float32).astype(np.int64)
        y = ops.take(y, np.minimum(at, old - 1), axis)
    return y


def _triangle(d: np.ndarray) -> np.ndarray:
    return np.maximum(1 - d, 0)


def _cubic(a: float, d: np.ndarray) -> np.ndarray:
    """Keys's kernel, whose slope at a distance of 1 is `a`."""
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.where(d < 1, near, np.where(d < 2, far, 0))


def _lanczos(d: np.ndarray) -> np.ndarray:
    angle = pi * np.where(d == 0, 1, d)
    lobes = 3 * evaluate("sin", angle) * evaluate("sin", angle / 3) / (angle * angle)
    return np.where(d == 0, 1, np.where(d < 3, lobes, 0))


def _filtered(
    kernel: Callable[[np.ndarray], np.ndarray],
    reach: int,
    antialias: bool,
    x: Operand,
    sizes: Any,
    scales: list[Any],
    align_corners: bool,
) -> Value:
    """`kernel` gives the weight at a distance, which is zero from `reach` on. Beyond the edge, an
    antialiasing filter has no taps, and any other repeats the last sample."""
    y: Value = x
    dtype = widened(x.dtype)
    for axis in (3, 2):
        old, new, scale = x.shape[axis], sizes[axis - 2], scales[axis - 2]
        if antialias and old == new:
            continue
        spacing = 1 / scale if scale else old / new
        if align_corners:
            spacing = (old - 1) / (new - 1) if new > 1 else 0
        shift = 0.5 if antialias or not align_corners else 0
        centres = spacing * (np.arange(new, dtype=dtype)[:, None] + shift) - shift
        stretch = max(spacing, 1) if antialias else 1
        side = ceil(reach * stretch)
        at = np.floor(centres).astype(np.int64) + np.arange(1 - side, 1 + side)
        weights = kernel(abs(at.astype(dtype) - centres) / stretch)
        if antialias:
            weights = np.where((at >= 0) & (at < old), weights, 0)
            total = np.cumsum(weights, 1)[:, -1:]
            weights /= np.where(total == 0, 1, total)
        # A tap with no weight repeats the heaviest, so it meets no further NaN.
        heaviest = np.take_along_axis(at, weights.argmax(1)[:, None], 1)
        taps = ops.take(y, np.where(weights == 0, heaviest, at).clip(0, old - 1), axis)
        y = (taps * weights.reshape(*at.shape, *[1] * (3 - axis))).sum(axis + 1)
    return y


for _axes, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _name, _method in [
        ("upsample_nearest", partial(_fused, "nearest")),
        (f"upsample_{_linear}", partial(_fused, _linear)),
        ("_upsample_nearest_exact", _nearest_exact),
    ]:
        rule(getattr(aten, f"{_name}{_axes}d"))(partial(_resize, _method))
for _op, _method in [
    (aten.upsample_bicubic2d, partial(_filtered, partial(_cubic, -0.75), 2, False)),
    (aten._upsample_bilinear2d_aa, partial(_filtered, _triangle, 1, True)),
    (aten._upsample_bicubic2d_aa, partial(_filtered, partial(_cubic, -0.5), 2, True)),
    (aten._upsample_lanczos2d_aa, partial(_filtered, _lanczos, 3, True)),
]:
    rule(_op)(partial(_resize, _method))
