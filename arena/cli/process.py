"""One process of the program: its arena, the hooks that reach its workers, and its exit."""

import os
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

from arena import state
from arena.adapters import torch
from arena.cli import hooks, summary, worker_stats
from arena.cli.exits import Exit
from arena.cli.imports import when_imported
from arena.cli.pages import Recorder
from arena.cli.settings import Settings
from arena.core import Arena
from arena.diagnostics import sites


class Process:
    """Making one puts this process on an arena. The main process then calls `start_as_main`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.arena = Arena(settings.capacity, poison=settings.poison)
        self._is_main = False
        self._stats = worker_stats.ProcessStats()
        self._recorder = Recorder(settings) if settings.report else None
        self._exit = Exit(self._finish, self._start_as_worker)
        self._folder_lock = threading.Lock()
        # A spawned worker starts from `python -c`, whose one line would pass for the user's.
        sites.hide("<string>")
        if settings.is_module:
            sites.show_package(settings.program)
        hooks.install(self.arena)
        hooks.cover_threads(self.arena)
        os.register_at_fork(before=self._make_folder)

    def start_as_main(self) -> None:
        if self._recorder:
            self._recorder.record(self.arena)
        if self._settings.trace:
            self.arena.trace = True
            state.watch_peak(self.arena)
            self._exit.catch_sigterm()
        self._is_main = True
        self._watch_imports()

    def _start_as_worker(self) -> None:
        self._is_main = False
        self.arena.trace = self._settings.trace
        inherited = self._stats
        self._stats = worker_stats.publish_own(self._settings.folder, self.arena)
        self._stats.imported_torch = inherited.imported_torch
        self._stats.missed_torch = inherited.missed_torch
        if self._recorder and self._recorder.start_in_worker(self.arena):
            self._exit.catch_sigterm()

    # ---- New workers ----

    def _make_folder(self) -> None:
        if self._is_main:
            with self._folder_lock:
                if self._settings.folder is None:
                    self._settings.folder = Path(tempfile.mkdtemp(prefix="pinarena-"))

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is spawned, or comes from a fork server, sets itself up by unpickling."""
        self._make_folder()
        return Process._spawned, (self._settings, sites.capture())

    @classmethod
    def _spawned(cls, settings: Settings, stack: sites.Stack) -> None:
        sites.inherit(stack)
        process = cls(settings)
        process._start_as_worker()
        process._watch_imports()

    # ---- PyTorch ----

    def _watch_imports(self) -> None:
        own = {
            "torch": self._cover_torch,
            "torch.utils.data._utils.signal_handling": self._keep_sigterm,
        }
        when_imported(hooks.for_workers(self.arena, self) | own)

    def _cover_torch(self, module: Any) -> None:
        if not hasattr(module, "Tensor"):  # the program's own module of that name
            return
        self._stats.imported_torch = True
        try:
            torch.load_allocator()
        except RuntimeError as error:
            self._stats.missed_torch = True
            if self._settings.capacity is not None:
                raise RuntimeError(
                    f"--capacity cannot take effect, because PyTorch is not covered: {error}"
                ) from None
            if self._is_main:
                summary.say(f"PyTorch is not covered: {error}")

    def _keep_sigterm(self, handling: Any) -> None:
        """A DataLoader's worker sets a SIGTERM handler in C, which exits before we can report."""
        set_handlers = handling._set_worker_signal_handlers

        def set_handlers_but_sigterm() -> None:
            set_handlers()
            self._exit.retake_sigterm(status=0)

        handling._set_worker_signal_handlers = set_handlers_but_sigterm

    # ---- The end ----

    def _finish(self) -> None:
        if self._is_main:
            try:
                self._summarise()
            finally:
                if self._settings.folder:
                    shutil.rmtree(self._settings.folder, ignore_errors=True)
        elif self._recorder:
            self._recorder.hand_over()

    def _summarise(self) -> None:
        settings, workers = self._settings, worker_stats.read_all(self._settings.folder)
        coverage = summary.coverage(self._stats, workers, settings.capacity is not None)
        holders = summary.holders(self.arena) if settings.trace else []
        pages = []
        if self._recorder and settings.report:
            busy = sum(it.peak > 0 for it in workers)
            pages = self._recorder.write(settings.report, coverage, busy)
        summary.say(
            *coverage, *summary.peaks(workers), *holders, *summary.totals(self.arena), *pages
        )
