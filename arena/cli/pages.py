"""`--report`: records the arenas of each process, and writes pages that link to each other."""

import functools
import os
import pickle
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from arena.cli.settings import Settings
from arena.core import Arena
from arena.diagnostics.recording import Recording
from arena.diagnostics.tables import counted
from arena.diagnostics.timeline import Timeline, format_of

MAX_ARENAS = 8  # a recording keeps its arena alive, and a program may make one in a loop
MAX_WORKERS = 8

# A signal to the whole process group ends the workers at the same time as the main process, which
# waits up to these seconds for a slot to leave each state.
_TIMEOUTS = {"recording": 1, "writing": 30}


class _Recorded(NamedTuple):
    number: int
    arena: Arena
    recording: Recording
    earlier_allocs: int


class Page(NamedTuple):
    name: str
    timeline: Timeline


def checked_path(name: str) -> Path:
    """Refuses a bad path now, and not when the program has already run."""
    format_of(name)
    path = Path(name).absolute()  # the program may change directory
    target = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(target, os.W_OK):
        raise ValueError(f"cannot write the report to {name!r}")
    return path


class Recorder:
    """Records a process's arena, and those that the program makes itself.

    Only the main process knows all the pages, so a worker hands it timelines through files.
    It claims the file N.slot, and renames one beside it from N.recording to N.writing to N.done.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._recorded: list[_Recorded] = []
        self._missed = 0
        self._slot: Path | None = None
        initialise = Arena.__init__

        @functools.wraps(initialise)
        def initialise_and_record(arena: Arena, *args: Any, **options: Any) -> None:
            initialise(arena, *args, **options)
            if len(self._recorded) > MAX_ARENAS:
                self._missed += 1
            elif self._recorded:
                self.record(arena)

        Arena.__init__ = initialise_and_record  # type: ignore[method-assign, assignment]

    def record(self, arena: Arena) -> None:
        """The first is the process's arena, and the rest are the program's own."""
        arena.trace = True
        recording = arena.record(self._settings.max_events).__enter__()
        self._recorded.append(
            _Recorded(len(self._recorded), arena, recording, arena.stats().allocs)
        )

    def _stop(self) -> list[_Recorded]:
        recorded, self._recorded = self._recorded, []
        for it in recorded:
            it.recording.__exit__()
        return recorded

    def _pages(self, worker: str | None) -> list[Page]:
        """One for each arena that was used, the highest peak first. The main process gets at
        least one."""
        ranked = sorted(self._stop(), key=lambda it: -it.arena.stats().high_water)
        used = [it for it in ranked if it.arena.stats().allocs > it.earlier_allocs]
        pages = []
        for it in used if used or worker else ranked[:1]:
            name = worker or "the main process"
            if it.number:
                name = f"its own arena {it.number}" + (f" in {worker}" if worker else "")
            pages.append(Page(name, it.recording.timeline()))
        return pages

    # ---- In a worker ----

    def start_in_worker(self, arena: Arena) -> bool:
        """Whether a slot was free. A forked worker starts the recordings that it inherits anew."""
        arenas = [it.arena for it in self._stop()] or [arena]
        self._slot = self._claim_slot()
        for it in arenas if self._slot else ():
            self.record(it)
        return self._slot is not None

    def _claim_slot(self) -> Path | None:
        folder = self._settings.folder
        for number in range(MAX_WORKERS) if folder else ():
            # The folder has gone if the main process has ended.
            with suppress(FileExistsError, FileNotFoundError):
                slot = Path(f"{folder}/{number}.slot")
                slot.touch(exist_ok=False)
                slot.with_suffix(".recording").touch()
                return slot
        return None

    def hand_over(self) -> None:
        if self._slot is None:
            return
        with suppress(FileNotFoundError):
            file = self._slot.with_suffix(".recording").rename(self._slot.with_suffix(".writing"))
            if pages := self._pages(f"worker {os.getpid()}"):
                file.write_bytes(pickle.dumps(pages))
                file.rename(file.with_suffix(".done"))
            else:  # a later worker can make better use of the slot
                file.unlink()
                self._slot.unlink()

    # ---- In the main process ----

    def write(self, path: Path, coverage: list[str], busy_workers: int) -> list[str]:
        """The first page gets the path, and the others numbered ones. Returns what to say."""
        own_pages, from_workers = self._pages(None), self._collect()
        pages = [*own_pages, *(page for handed in from_workers for page in handed)]
        paths = [path, *(path.with_stem(f"{path.stem}-{n}") for n in range(2, len(pages) + 1))]
        links = [(page.name, to.name) for page, to in zip(pages, paths)]
        gaps = self._gaps(busy_workers - len(from_workers))
        said, written = [], []
        for index, ((name, timeline), target) in enumerate(zip(pages, paths)):
            timeline.title = f"{Path(self._settings.program).name}: {name}"
            timeline.coverage += [*coverage, *gaps]
            timeline.links = links[:index] + links[index + 1 :]
            try:
                timeline.save(target)
            except OSError as error:
                said.append(f"cannot write {target}: {error.strerror}")
                continue
            if index < len(own_pages) or timeline.warning:
                said.append(f"wrote {name} to {target}. {timeline.warning or ''}".rstrip(". "))
            else:
                written.append(target.name)
        if written:
            said.append(f"wrote the workers to {', '.join(written)}")
        return said + gaps

    def _collect(self) -> list[list[Page]]:
        folder, start = self._settings.folder, time.monotonic()
        if folder is None:
            return []
        for suffix, seconds in _TIMEOUTS.items():
            while any(folder.glob(f"*.{suffix}")) and time.monotonic() - start < seconds:
                time.sleep(0.01)
        return [pickle.loads(file.read_bytes()) for file in sorted(folder.glob("*.done"))]

    def _gaps(self, unrecorded_workers: int) -> list[str]:
        gaps = []
        if self._missed:
            gaps.append(
                f"There is no page for {counted(self._missed, 'arena')} after the program's "
                f"first {MAX_ARENAS}."
            )
        if unrecorded_workers > 0:
            gaps.append(
                f"There is no page for {counted(unrecorded_workers, 'worker')}: only {MAX_WORKERS} "
                "are recorded, and not one that is killed or outlives the main process."
            )
        return gaps
