"""The modes of csrc/kernels/shared/modes.h as enums. The kernel table says what each value does."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from graph.engines import _kernels

_make_enum: Any = IntEnum  # the members come from C, where a type checker cannot see them

MODES: dict[str, Any] = {
    name: _make_enum(name.title().replace("_", ""), values, start=0, module=__name__)
    for name, values in _kernels.MODES
}

ReduceKind = MODES["reduce_kind"]
CumulateKind = MODES["cumulate_kind"]
SoftmaxKind = MODES["softmax_kind"]
LossReduction = MODES["loss_reduction"]
PoolKind = MODES["pool_kind"]
