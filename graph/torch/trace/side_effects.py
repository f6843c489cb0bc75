"""Warns of what the user's Python did while it was traced, and will not do again at each step."""

from __future__ import annotations

import gc
import pickle
import random

import numpy as np
import torch
from torch.distributions import Distribution

from graph.engines.errors import warn_user
from graph.torch.errors import TracingWarning
from graph.torch.trace.modules import Modules
from graph.torch.trace.recording import Recorder


def generator_states() -> dict[str, bytes]:
    states = {"random": random.getstate(), "numpy.random": np.random.get_state()}
    return {name: pickle.dumps(state) for name, state in states.items()}


def warn_of_side_effects(recorder: Recorder, modules: Modules, states: dict[str, bytes]) -> None:
    """`states` are those of the generators before the trace."""
    _warn_of_draws(states)
    _warn_of_counters(modules)
    _warn_of_kept_tensors(recorder)


def _warn_of_draws(before: dict[str, bytes]) -> None:
    if drawn := [name for name, state in generator_states().items() if state != before[name]]:
        warn_user(
            f"{drawn[0]} was drawn from while the function was traced, and every step will use "
            "those same numbers: draw with PyTorch, or outside the function, and pass the result",
            TracingWarning,
        )


def _warn_of_counters(modules: Modules) -> None:
    for slot, before in modules.changed():
        if {type(before), type(slot.get())} <= {int, float} and slot.get() != before:
            return warn_user(
                f"the function changes the number {slot.name!r} of a module, which happens only "
                "while it is traced: keep it in a buffer, or pass it as a float",
                TracingWarning,
            )


def _warn_of_kept_tensors(recorder: Recorder) -> None:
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
