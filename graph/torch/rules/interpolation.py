"""Resizing. The `scales` set the spacing of the samples, and the result sets their count."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch

from graph import ops
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.value import Value
from graph.engines.dtypes import widened
from graph.ops.interpolation import Interpolate
from graph.torch.program import Var
from graph.torch.rules.linear import require_floats
from graph.torch.table import aten, rule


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


def _filtered(op: Any, x: Operand, sizes: Any, scales: list[Any], align_corners: bool) -> Value:
    """A filter works on each axis alone, so PyTorch's result for an identity matrix holds all of
    its weights."""
    y: Value = x
    for axis in (3, 2):
        old, new = x.shape[axis], sizes[axis - 2]
        impulses = torch.from_numpy(np.eye(old, dtype=widened(x.dtype))).reshape(old, 1, 1, old)
        matrix = op(impulses, (1, new), align_corners, None, scales[axis - 2]).numpy()[:, 0, 0].T
        at = np.argsort(matrix == 0, 1, kind="stable")[:, : (matrix != 0).sum(1).max(initial=1)]
        weights = np.take_along_axis(matrix, at, 1)
        # A tap that only fills the table repeats the first, so it meets no further NaN.
        taps = ops.take(y, np.where(weights == 0, at[:, :1], at), axis)
        y = (taps * weights.reshape(*at.shape, *[1] * (3 - axis))).sum(axis + 1)
    return y


for _axes, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _name, _method in [
        ("upsample_nearest", partial(_fused, "nearest")),
        (f"upsample_{_linear}", partial(_fused, _linear)),
        ("_upsample_nearest_exact", _nearest_exact),
    ]:
        rule(getattr(aten, f"{_name}{_axes}d"))(partial(_resize, _method))
for _op in (
    aten.upsample_bicubic2d,
    aten._upsample_bilinear2d_aa,
    aten._upsample_bicubic2d_aa,
    aten._upsample_lanczos2d_aa,
):
    rule(_op)(partial(_resize, partial(_filtered, _op.default)))
