"""Where the first weights come from.

A layer draws them from its `rng`, a NumPy Generator or a seed. Without one they come from a stream
that starts the same in every process, and that `manual_seed` restarts.
"""

from __future__ import annotations

import numpy as np

from graph.engines.errors import GraphError

Rng = np.random.Generator | int | None
_stream = np.random.default_rng(0)


def manual_seed(seed: int) -> None:
    global _stream
    _stream = np.random.default_rng(seed)


def generator(rng: Rng) -> np.random.Generator:
    try:
        return _stream if rng is None else np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise GraphError(f"rng must be a NumPy Generator or a seed from 0, not {rng!r}") from None
