"""`python -m arena --report`: records NumPy's arena, and those that the program makes itself."""

import atexit
import functools
import os
import sys
from pathlib import Path
from typing import Any

from arena.core import Arena
from arena.diagnostics.recording import Recording
from arena.diagnostics.timeline import format_of

MAX_ARENAS = 8  # a recording keeps its arena alive, and a program may make one in a loop


class ProgramRecorder:
    def __init__(self, path: str, program: str, max_events: int) -> None:
        """Checks the path now, and not when the program has already run."""
        format_of(path)
        self._path = Path(path).absolute()  # the program may change directory
        target = self._path if self._path.exists() else self._path.parent
        if self._path.is_dir() or not self._path.parent.is_dir() or not os.access(target, os.W_OK):
            raise ValueError(f"cannot write the report to {path!r}")
        self._program, self._max_events, self._pid = program, max_events, os.getpid()
        self._recorded: list[tuple[str, Arena, Recording]] = []
        self._missed = 0

    def start(self, numpy_arena: Arena) -> None:
        self._record("NumPy's arena", numpy_arena)
        initialise = Arena.__init__

        @functools.wraps(initialise)
        def initialise_and_record(arena: Arena, *args: Any, **options: Any) -> None:
            initialise(arena, *args, **options)
            if len(self._recorded) <= MAX_ARENAS:
                self._record(f"its own arena {len(self._recorded)}", arena)
            else:
                self._missed += 1

        Arena.__init__ = initialise_and_record  # type: ignore[method-assign, assignment]
        atexit.register(self._save)

    def _record(self, name: str, arena: Arena) -> None:
        arena.trace = True
        self._recorded.append((name, arena, arena.record(self._max_events).__enter__()))

    def _save(self) -> None:
        """The arena with the highest peak gets the path, and the others numbered ones beside it."""
        if os.getpid() != self._pid:  # a forked child
            return
        for _, _, recording in self._recorded:
            recording.__exit__()
        ranked = sorted(self._recorded, key=lambda entry: -entry[1].stats().high_water)
        for rank, (name, _, recording) in enumerate(ranked, start=1):
            if rank > 1 and not recording.events:
                continue
            path = self._path if rank == 1 else self._path.with_stem(f"{self._path.stem}-{rank}")
            timeline = recording.timeline()
            timeline.title = f"{Path(self._program).name}: {name}"
            try:
                timeline.save(path)
                _say(f"wrote {name} to {path}. {timeline.warning or ''}".rstrip(". "))
            except OSError as error:
                _say(f"cannot write {path}: {error.strerror}")
        if self._missed:
            _say(
                f"{self._missed:,} arenas after the program's first {MAX_ARENAS} were not recorded"
            )


def _say(message: str) -> None:
    print(f"arena: {message}", file=sys.stderr)
