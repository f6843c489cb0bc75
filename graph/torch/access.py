"""The tensors that a compiled step reads and writes, for threads that share them."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from graph.core.access import ids
from graph.core.transaction import Access
from graph.torch.guards import Guarded


def access_of_traces(traces: Iterable[Guarded], trained: Iterable[torch.Tensor]) -> Access:
    reads, writes = [], [*trained]
    for it in [*traces]:
        captured, first = it.trace.captured, it.arguments
        reads += captured
        writes += [t for at, t in enumerate(captured, first) if at in it.trace.written]
    return Access(ids(reads), ids(writes))
