"""How a kernel reports a bad index: through a status word in the GPU's memory."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from graph.engines.dtypes import INT64
from graph.engines.errors import BadIndexError, blame
from graph.engines.memory import Memory, address

# The status words that this context has locked. The threads of a parallel pass inherit it.
_locked: ContextVar[tuple[StatusWord, ...]] = ContextVar("locked", default=())


class StatusWord:
    """Once a kernel sets it, every later kernel does nothing until the host clears it."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.tensor = memory.persistent((3,), INT64)  # a Status of common.cuh
        self.unchecked = False
        """Whether a kernel may have set it since it was last read."""
        self._faults: dict[tuple[str, str], int] = {}
        self._faults_lock = threading.Lock()
        self._lock = threading.Lock()

    def number(self, what: str, label: str) -> int:
        """What a kernel writes to say that the node `label` met a bad `what`."""
        with self._faults_lock:
            return self._faults.setdefault((what, label), len(self._faults) + 1)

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

    def raise_fault(self) -> None:
        """Waits for the word if any kernel can have set it, and raises what it reports."""
        if not self.unchecked:
            return
        fault, value, limit = self._memory.download(self.tensor).tolist()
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
