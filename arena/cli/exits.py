"""Runs one function however the process ends: by returning, by `os._exit` or by SIGTERM."""

import _thread
import atexit
import contextvars
import ctypes
import os
import signal
import threading
from collections.abc import Callable
from signal import SIG_DFL, SIGTERM
from signal import getsignal as _get_handler
from signal import signal as _set_handler
from typing import Any

_LOCK_TIMEOUT = 5  # seconds


class Exit:
    """Calls `finish` once. The program still sees SIG_DFL as SIGTERM's handler, and if it sets a
    handler of its own, that one runs in place of ours."""

    def __init__(self, finish: Callable[[], object], start_child: Callable[[], object]) -> None:
        """A forked child calls `start_child`, with SIGTERM no longer caught, and `finish` too."""
        self._finish, self._start_child = finish, start_child
        self._forking = threading.local()
        self._pipe: tuple[int, int] | None = None
        self._begin()
        # It is registered before the program's handlers, so it runs after them and its threads.
        atexit.register(self._end)
        exit_now = os._exit

        def end_and_exit(status: int) -> None:  # multiprocessing's forked children leave this way
            try:
                self._end()
            finally:
                exit_now(status)

        os._exit = end_and_exit  # type: ignore[assignment]
        os.register_at_fork(
            before=self._hold_sigterm,
            after_in_parent=self._release_sigterm,
            after_in_child=self._in_child,
        )

    def _begin(self) -> None:
        self._lock = threading.RLock()
        self._finishing = self._finished = self._terminated = False
        self._status_on_sigterm: int | None = None

    def _hold_sigterm(self) -> None:
        """Until a child has its own pipe, a signal to it would wake its parent's watcher."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])

    def _release_sigterm(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _in_child(self) -> None:
        self._begin()
        if self._pipe is not None:
            self._wake_watcher(False)
            for descriptor in self._pipe:
                os.close(descriptor)
            self._pipe = None
            if _get_handler(SIGTERM) == self._on_sigterm:
                _set_handler(SIGTERM, SIG_DFL)
        try:
            self._start_child()
        finally:
            self._release_sigterm()

    def catch_sigterm(self) -> None:
        """Python runs a handler only between the main thread's instructions, and that thread may
        be blocked for good, as an idle pool worker is. So another thread watches for it too."""
        self._pipe = os.pipe()
        os.set_blocking(self._pipe[1], False)
        _thread.start_new_thread(self._watch, (self._pipe[0],))
        signal.signal, signal.getsignal = self._signal, self._getsignal  # type: ignore[assignment]
        if _get_handler(SIGTERM) == SIG_DFL:
            self._signal(SIGTERM, SIG_DFL)

    def retake_sigterm(self, status: int) -> None:
        """Stands in for a handler in C that only exits with `status`."""
        if self._pipe is not None:
            self._status_on_sigterm = status
            self._signal(SIGTERM, SIG_DFL)

    def _signal(self, signalnum: int, handler: Any) -> Any:
        previous = self._getsignal(signalnum)
        if signalnum != SIGTERM or self._pipe is None:
            _set_handler(signalnum, handler)
        else:
            _set_handler(SIGTERM, self._on_sigterm if handler == SIG_DFL else handler)
            self._wake_watcher(handler == SIG_DFL)
        return previous

    def _getsignal(self, signalnum: int) -> Any:
        handler = _get_handler(signalnum)
        return SIG_DFL if handler == self._on_sigterm else handler

    def _wake_watcher(self, wanted: bool) -> None:
        assert self._pipe is not None
        previous = signal.set_wakeup_fd(self._pipe[1] if wanted else -1)
        if previous not in (-1, self._pipe[1]):  # an event loop's
            signal.set_wakeup_fd(previous)

    def _watch(self, descriptor: int) -> None:
        while signals := os.read(descriptor, 64):
            if SIGTERM in signals:
                self._on_sigterm()

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True
        # The other thread may need a lock that the interrupted code holds, such as the import lock.
        if self._lock.acquire(timeout=_LOCK_TIMEOUT):
            try:
                self._end()
            finally:
                self._lock.release()

    def _end(self) -> None:
        with self._lock:
            if self._finishing:  # the signal has interrupted the call that will act on it
                return
            self._finishing = True
            try:
                if not self._finished:
                    self._finished = True
                    contextvars.Context().run(self._finish)  # off the arena, which may be full
            finally:
                self._finishing = False
                if self._terminated:
                    self._die()

    def _die(self) -> None:
        libc = ctypes.CDLL(None)
        if self._status_on_sigterm is not None:
            libc._exit(self._status_on_sigterm)
        libc.signal(SIGTERM, None)  # Python lets only the main thread restore the default
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])
        signal.raise_signal(SIGTERM)
        libc._exit(128 + SIGTERM)  # the first process of a container is immune to the default
