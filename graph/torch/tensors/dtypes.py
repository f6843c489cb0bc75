"""Which tensors a graph can stand in for, and in which of its dtypes."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from graph.engines.dtypes import BOOL, FLOAT32, FLOAT64, INT64, bfloat16

CPU = torch.device("cpu")
NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32)
MASKS = (torch.bool, torch.uint8)
"""As an index, a tensor of these dtypes is a mask."""
_HELD_AS = {
    torch.float32: FLOAT32,
    torch.float64: FLOAT64,
    torch.int64: INT64,
    torch.bool: BOOL,
    **dict.fromkeys(NARROW_INTEGERS, INT64),
}
_PLAIN = (torch.Tensor, torch.nn.Parameter, FakeTensor)


def held_as(dtype: torch.dtype) -> np.dtype:
    return bfloat16() if dtype == torch.bfloat16 else _HELD_AS[dtype]


@cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """The NumPy dtype of the same width. `held_as` may give a wider one."""
    return bfloat16() if dtype == torch.bfloat16 else np.dtype(str(dtype).removeprefix("torch."))


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.bfloat16 else dtype


def wrapped(x: Any, dtype: torch.dtype) -> Any:
    """int64 values, or a Python integer, as a narrower integer would hold them."""
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return (x - low) % (high - low + 1) + low


def tensor_problem(t: torch.Tensor) -> str | None:
    """Why no graph can hold this tensor, or None. The text goes after the tensor's name."""
    if torch.nn.parameter.is_lazy(t):
        return "is not initialised yet: call the model once before it is compiled"
    if t.device.type not in ("cpu", "cuda"):
        return (
            f"is on {t.device}, and only CPU and CUDA tensors are supported: move it with .cpu() "
            "or .cuda()"
        )
    if t.is_nested:
        return "is a nested tensor, which is not supported: pad it, and pass a mask"
    if t.layout != torch.strided:
        return f"is sparse ({t.layout}), which is not supported: make it dense with .to_dense()"
    if t.is_complex():
        return "is complex, which is not supported: keep its real and imaginary parts apart"
    if computed_in(t.dtype) not in _HELD_AS:
        way_out = ".float() or .bfloat16()" if t.is_floating_point() else ".long()"
        return f"is {t.dtype}, which is not supported: convert it, or its model, with {way_out}"
    if type(t) not in _PLAIN and type(t).__torch_dispatch__ != torch.Tensor.__torch_dispatch__:
        return f"is a {type(t).__name__}, which has ops of its own: pass a plain tensor"
    return None


def backend_problem(t: torch.Tensor) -> str | None:
    """As `tensor_problem`, for the backend, whose plans give bare addresses to CPU kernels."""
    if t.is_cpu:
        return tensor_problem(t)
    return (
        f'is on {t.device}, and backend="pinarena" runs only on the CPU: move it with .cpu(), or '
        "for a model on a CUDA device use graph.torch.compile_step"
    )


def on_two_devices(device: torch.device, other: torch.device) -> str:
    """The text of an error, to go after the name of a tensor on `device`."""
    return (
        f"is on {device}, but the step also uses {other}, and a compiled step runs on one device: "
        "move the whole model there with model.to(...)"
    )


def autocast_problem(device: torch.device = CPU) -> str | None:
    """The text of an error if autocast is on for this device or for the CPU, or else None."""
    if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled(device.type)):
        return None
    return (
        "autocast is on, and is not supported: leave out torch.autocast, and train in float32 or "
        "convert the model with .bfloat16()"
    )
