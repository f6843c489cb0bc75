"""A history that can be saved, as a page or as a Chrome trace."""

import os
from pathlib import Path

from arena.diagnostics.chrome_trace import chrome_trace_of
from arena.diagnostics.history import History
from arena.diagnostics.page import page_of


class Timeline(History):
    def save(self, path: str | os.PathLike[str]) -> None:
        write = self.page if format_of(path) == "html" else self.chrome_trace
        Path(path).write_text(write(), encoding="ascii")

    def page(self) -> str:
        """One HTML file that needs nothing else."""
        return page_of(self)

    def chrome_trace(self) -> str:
        """Trace events, which Perfetto and chrome://tracing open."""
        return chrome_trace_of(self)


def format_of(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in (".html", ".htm", ".json"):
        raise ValueError(
            f"cannot tell what to write to {os.fspath(path)!r}: "
            "end the name in .html for a page, or in .json for a Chrome trace"
        )
    return "json" if suffix == ".json" else "html"
