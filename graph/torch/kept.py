"""Finds the traced tensors that the user's Python still holds when the trace is over."""

from __future__ import annotations

import gc

import torch
from torch.distributions import Distribution

from graph.engines.errors import warn_user
from graph.torch.errors import TracingWarning
from graph.torch.recording import Recorder


def warn_of_kept_tensors(recorder: Recorder) -> None:
    fakes = [(fake, var.call) for fake, var in recorder.release() if var.call is not None]
    if any(fake() is not None for fake, _ in fakes):
        gc.collect()
    # Autograd keeps alive whatever went into a tensor, so the last one is the user's.
    t, call = next(((t, call) for it, call in fakes[::-1] if (t := it()) is not None), (None, None))
    if t is not None and not _is_in_a_distribution(t):
        warn_user(
            f"the result of {call} is still held after tracing, as by a list or a dict outside "
            "the function. Python runs only while tracing, so that tensor has no values, and "
            "later steps store no other there. To keep it, return it, or assign it to an "
            "attribute of a module",
            TracingWarning,
        )


def _is_in_a_distribution(t: torch.Tensor) -> bool:
    """A policy keeps its latest distribution, and makes a new one before each use."""
    found = [it for it in gc.get_objects() if issubclass(type(it), Distribution)]
    return any(t is item for it in found for item in vars(it).values())
