"""Which line `trace=True` names: the innermost one that is not a library's."""

import functools
import importlib.util
import os
from pathlib import Path

from arena._shim import Heap, Label, hidden_paths
from arena.devices import KINDS

_LIBRARIES = (
    *(library for kind in KINDS for library in kind.libraries),
    *("arena", "scipy", "sklearn", "pandas"),
    *("contextlib", "copy", "threading", "concurrent"),
)


def hide(path: str | os.PathLike[str]) -> None:
    """Makes traces pass over a file, or all files in a folder, and name their caller."""
    prefix = os.path.abspath(path)
    prefix += os.sep if os.path.isdir(prefix) else ""
    if prefix not in hidden_paths:
        hidden_paths.append(prefix)


@functools.cache
def hide_libraries() -> None:
    for name in _LIBRARIES:
        try:
            spec = importlib.util.find_spec(name)
        except ValueError:  # a stand-in module with no spec
            continue
        if spec and spec.origin:
            hide(Path(spec.origin).parent if spec.submodule_search_locations else spec.origin)


def named(heap: Heap, number: int) -> tuple[str | None, str | None]:
    """The label and the "file:line" that the core knows by a number."""
    label, site = heap._labels[number], heap._sites.get(number)
    return None if label is None else str(label), site and f"{site[0]}:{site[1]}"


def owner_of(heap: Heap, number: int) -> str | None:
    """The owner that the label of this number names."""
    label = heap._labels[number]
    return label.owner if isinstance(label, Label) else None


def shortened(site: str | None) -> str:
    """A site with no leading working directory."""
    try:
        return (site or "").removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
    except OSError:  # the directory has been removed
        return site or ""
