"""Gives back to PyTorch's generator what a failed call took, so that the next call draws alike."""

from __future__ import annotations

import torch

generator_state = torch.default_generator.get_state


def undo_draws(before: torch.Tensor, count: int) -> None:
    """Takes back `count` numbers of 64 bits. If anything else has drawn since the state was
    `before`, as another thread may have, it leaves the generator alone."""
    replayed = torch.Generator("cpu").set_state(before)
    torch.empty(count, dtype=torch.int64, device="cpu").random_(generator=replayed)
    if replayed.get_state().equal(generator_state()):
        torch.default_generator.set_state(before)
