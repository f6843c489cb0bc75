"""A step's traces and graphs: finds the one for a call, makes it if need be, and keeps the rest."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from graph.compile.plan.cache import RecentPlans
from graph.core.state import State
from graph.engines.errors import warn_user
from graph.torch.errors import TracingWarning, warn_of_fallbacks
from graph.torch.step.guards import Guarded
from graph.torch.step.parameters import Memory
from graph.torch.step.specialised import Specialised
from graph.torch.tensors.arrays import array_of
from graph.torch.tensors.dtypes import CPU
from graph.torch.trace.leaves import numbers_of
from graph.torch.trace.nesting import Nesting
from graph.torch.trace.tracing import trace

MAX_TRACES, MAX_GRAPHS = 16, 256
_TOO_OFTEN, _WITHIN_CALLS = 8, 32


class _RecentGraphs(RecentPlans):
    def _is_small(self) -> bool:
        return len(self) < MAX_GRAPHS


class TraceCache:
    """All its traces are for one device. `memory_on` gives the parameters for a device."""

    def __init__(
        self,
        fn: Callable[..., Any],
        trains: bool,
        fallback: str,
        memory_on: Callable[[torch.device], Memory],
    ) -> None:
        self._fn, self._trains, self._fallback = fn, trains, fallback
        self._memory_on = memory_on
        with torch.inference_mode(False):
            self.key = torch.zeros(2, dtype=torch.int64, device="cpu")
        """The seed and the counter of the graphs' random numbers."""
        self.rng = State.over(array_of(self.key))
        """The graphs' view of `key`. It shares that memory until it first moves to a GPU."""
        self.traces: list[Guarded] = []
        """The most recently used first."""
        self.count = 0
        """How many traces it has made, with those that it has dropped."""
        self.graphs = _RecentGraphs()
        self.recent: dict[Hashable, Specialised] = {}
        """By the key of a call, the graph that served the latest one like it."""
        self._reported: set[str] = set()
        self._rebuilt_at: deque[int] | None = deque(maxlen=_TOO_OFTEN)

    def clear(self) -> None:
        self.traces.clear()
        self.graphs.clear()
        self.recent.clear()

    def trace_for(self, nesting: Nesting, leaves: Sequence[Any], call: int) -> Guarded:
        """A trace that holds for these arguments. `call` is the number of the step's call."""
        causes = []
        inside_trace = any(type(it) is FakeTensor for it in leaves)  # `trace` will refuse it
        for it in [] if inside_trace else [*self.traces]:
            if cause := it.lasting_change():
                self._drop(it)
            elif not (cause := it.mismatch(nesting, leaves)):
                self.traces.remove(it)
                self.traces.insert(0, it)
                return it
            causes.append(cause)
        if causes:
            self.note_rebuild(causes[0], call)
        with ExitStack() as stack:
            if self._trains:
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.enable_grad())
            traced = trace(self._fn, nesting, leaves)
        arguments = sum(isinstance(it, torch.Tensor) for it in leaves)
        guarded = Guarded(traced, arguments, self._memory_on(traced.device), self._trains)
        if len(self.traces) == MAX_TRACES:
            self._drop(self.traces[-1])
        self.traces.insert(0, guarded)
        self.count += 1
        return guarded

    def graph_for(self, guarded: Guarded, leaves: Sequence[Any], call: int) -> Specialised:
        sizes = id(guarded), *[it.shape for it in leaves if isinstance(it, torch.Tensor)]
        floats = guarded.trace.floats(numbers_of(leaves))

        def key() -> Hashable:
            return sizes, *[(at, repr(floats[at])) for at in guarded.fixed]

        if (found := self.graphs.get(key())) is not None:
            return found
        if guarded.fixed and any(it[0] == sizes for it in self.graphs):  # type: ignore[index]
            self.note_rebuild("an op needs the value of a float argument, which changed", call)
        engine = self._memory_on(guarded.trace.device).engine
        # Constants are made and folded on the CPU, whatever the user's default device.
        with nullcontext() if torch.get_default_device() == CPU else torch.device("cpu"):
            found = Specialised(guarded, leaves, self._fallback, engine, self.rng)
        warn_of_fallbacks({str(it): why for it, why in found.fallbacks}, self._reported)
        guarded.fixed = sorted({*guarded.fixed, *found.fixed})
        if self.graphs.add(key(), found):
            self.recent.clear()
        return found

    def note_rebuild(self, cause: str, call: int) -> None:
        """Warns, once, if work that should last is done again at many of the calls."""
        if (calls := self._rebuilt_at) is None:
            return
        calls.append(call)
        if len(calls) == _TOO_OFTEN and call - calls[0] < _WITHIN_CALLS:
            self._rebuilt_at = None
            message = f"this step keeps being compiled again, which is slow, because {cause}"
            warn_user(message, TracingWarning)

    def _drop(self, guarded: Guarded) -> None:
        self.traces.remove(guarded)
        self.recent.clear()
        for key in [key for key, it in self.graphs.items() if it.guarded is guarded]:
            del self.graphs[key]
