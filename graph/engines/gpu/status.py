"""How a kernel reports a bad index: through a status word in the GPU's memory."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from graph.engines.dtypes import INT64
from graph.engines.errors import BadIndexError, blame
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch
from graph.engines.memory import Copies, Memory, address

# The status words that this context has locked. The threads of a parallel pass inherit it.
_locked: ContextVar[tuple[StatusWord, ...]] = ContextVar("locked", default=())


class StatusWord:
    """Once a kernel sets it, every later kernel does nothing until the host clears it."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.tensor = memory.persistent((3,), INT64)
        """Zero or the number of the launch at fault, the bad index, and its limit."""
        self.unchecked = False
        """Whether a kernel may have set it since it was last read."""
        self._copies: Copies = ()
        self._faults: dict[tuple[str, str], int] = {}
        self._faults_lock = threading.Lock()
        self._lock = threading.Lock()

    def number(self, launch: Launch) -> int:
        """What a launch's kernel writes when it meets a bad index, or 0 if it checks none."""
        if not (what := KERNELS[launch.kernel].checks):
            return 0
        with self._faults_lock:
            fault = what, launch.label or launch.kernel
            return self._faults.setdefault(fault, len(self._faults) + 1)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Callers take turns, or the fault of one would stop the kernels of another."""
        if self in _locked.get():
            yield
            return
        with self._lock:
            token = _locked.set((*_locked.get(), self))
            try:
                yield
            finally:
                _locked.reset(token)

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Locks the word for a pass, and leaves it clear for the next."""
        with self.locked():
            try:
                yield
            except Exception:
                # A bad index comes first: a custom node may have failed on the garbage after it.
                self.raise_fault()
                raise
            finally:
                if self.unchecked:
                    self._clear()

    @contextmanager
    def read_with(self, copies: Copies) -> Iterator[None]:
        """Adds these copies to the next download of the word, so that both take one wait. If the
        body reads the word the copies are made then, and otherwise at the end."""
        with self.locked():
            self._copies = copies
            try:
                yield
                self.raise_fault()
            finally:
                self._copies = ()

    def raise_fault(self) -> None:
        """Waits for the word if any kernel can have set it, and raises what it reports."""
        if not (self.unchecked or self._copies):
            return
        word, copies, self._copies = np.empty(*self.tensor.spec), self._copies, ()
        self._memory.download_all([(word, self.tensor), *copies])
        fault, value, limit = word.tolist()
        if not fault:
            self.unchecked = False
            return
        self._clear()
        what, label = list(self._faults)[fault - 1]
        error = BadIndexError(what, value, limit)
        blame(error, label)
        raise error

    def _clear(self) -> None:
        self._memory.device.fill(address(self.tensor), self.tensor.nbytes, 0)
        self.unchecked = False
