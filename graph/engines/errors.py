"""The errors of the graph package."""

import sys
import warnings
from collections.abc import Iterable

_MADE_AT = "\n  The node was made at "


class GraphError(ValueError):
    """A graph was built or called wrongly. The message names the node or input, and the cause."""


class BadIndexError(GraphError, IndexError):
    """A kernel met an id or a target out of range."""

    def __init__(self, what: str, value: int, limit: int) -> None:
        super().__init__(f"{what} {value} is out of range: it must be at least 0 and below {limit}")
        self.what, self.value, self.limit = what, value, limit

    def __reduce__(self) -> tuple:
        return type(self), (self.what, self.value, self.limit), {"args": self.args}


def blame(error: BaseException, where: str, source: str = "") -> None:
    """Names the node in an error, and the file and line that made the innermost one. Anyone else's
    error keeps its type and text, and gets a note."""
    if isinstance(error, GraphError) and error.args:
        error.args = (f"{where}: {error.args[0]}", *error.args[1:])
        add_source(error, source)
    elif isinstance(error, Exception):
        error.add_note(f"in {where}{_MADE_AT + source if source else ''}")


def add_source(error: GraphError, source: str) -> None:
    if source and _MADE_AT not in str(error):
        error.args = (f"{error.args[0]}{_MADE_AT}{source}", *error.args[1:])


def listed(names: Iterable[object], most: int = 4) -> str:
    """Lists the first few names for a message, and says how many more there are."""
    shown = [*map(repr, names)]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more or "none"


def warn_user(message: str, kind: type[Warning]) -> None:
    """Warns at the innermost line that is not this library's."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("graph.", "arena.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, kind, stacklevel=level)
