"""Float32 state that PyTorch's optimizers take for bfloat16.

A plain `optimizer.step()` needs state in its parameter's dtype, and `load_state_dict` casts to that
dtype. A bfloat16 is the upper half of a float32, so PyTorch gets a view of the upper halves. The
lower ones lie between them in the same storage, which `torch.save` and `deepcopy` keep whole.
"""

from __future__ import annotations

import torch


def upper_halves(whole: torch.Tensor) -> torch.Tensor:
    """For a float32 tensor that fills its storage, on a little-endian CPU."""
    strides = [2 * it for it in whole.stride()]
    halves = whole.new_empty(0, dtype=torch.bfloat16)
    return halves.set_(whole.untyped_storage(), 1, whole.shape, strides)


def whole_floats(t: torch.Tensor) -> torch.Tensor | None:
    """The tensor whose `upper_halves` this one is, if there is one."""
    storage, odd_strides = t.untyped_storage(), any(it % 2 for it in t.stride())
    if odd_strides or (t.storage_offset(), storage.nbytes()) != (1, 4 * t.numel()):
        return None
    whole = t.new_empty(0, dtype=torch.float32)
    return whole.set_(storage, 0, t.shape, [it // 2 for it in t.stride()])
