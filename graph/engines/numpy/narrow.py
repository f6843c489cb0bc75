"""Narrow operands for every reference kernel: it runs on widened copies, and each output is then
rounded once. The other engines must give what this gives, with no copies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph.engines.dtypes import is_narrow, widened
from graph.engines.kernels import Kernel

Arrays = Sequence[np.ndarray | None]


def _is_narrow(array: np.ndarray | None) -> bool:
    return array is not None and is_narrow(array.dtype)


def _widened(arrays: Arrays) -> list[Any]:
    return [it if it is None else it.astype(widened(it.dtype), copy=False) for it in arrays]


def with_narrow_operands(kernel: Kernel, run: Callable[..., None]) -> Callable[..., None]:
    def launch(outs: Sequence[Any], ins: Arrays, params: Sequence[Any]) -> None:
        if not any(map(_is_narrow, (*outs, *ins))):
            return run(outs, ins, params)
        kernel.check(outs, ins, params)
        # A program converts as it stores, and may compute in a dtype wider than float32.
        has_program = kernel.elementwise or kernel.takes_epilogue
        wide_outs, wide_ins, addend = outs if has_program else _widened(outs), _widened(ins), None
        if kernel.addend is not None and _is_narrow(outs[0]):
            addend, wide_ins[kernel.addend] = wide_ins[kernel.addend], None
        run(wide_outs, wide_ins, params)
        for out, wide in zip(outs, wide_outs):
            if wide is not out:
                out[...] = wide
        if addend is not None:
            outs[0][...] = outs[0].astype(addend.dtype) + addend

    return launch
