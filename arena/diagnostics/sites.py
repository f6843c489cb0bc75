"""Where a block or a pin comes from: its call stack, and in that the user's own line.

The site is the innermost line that is not a library's. A library is pinarena, Python's own, or any
installed package but the one that `python -m` runs. A stack keeps up to 32 of the frames that the
site called, and 15 of its callers.
"""

import functools
import importlib.util
import os
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from arena._shim import Heap, Label, current_stack, inherited_stack, path_rules
from arena.devices import KINDS

# These are libraries wherever they lie, as in an editable install.
_LIBRARIES = (
    *(library for kind in KINDS for library in kind.libraries),
    *("arena", "scipy", "sklearn", "pandas", "transformers"),
)
# PyTorch passes through these on its way into every module.
_MODULE_CALLS = ("_wrapped_call_impl", "_call_impl")


class Frame(NamedTuple):
    """One call in a stack."""

    file: str
    line: int
    function: str
    library: bool

    @property
    def site(self) -> str:
        return f"{self.file}:{self.line}"

    def __str__(self) -> str:
        site = self.site.rpartition("-packages" + os.sep)[2] if self.library else self.site
        return f"{shortened(site)} in {self.function}"


Stack = tuple[Frame, ...]
"""Innermost first."""


class Origin(NamedTuple):
    """What the core knows by a label number."""

    label: str | None
    site: str | None = None
    """The user's own "file:line"."""
    stack: Stack = ()
    module: str | None = None
    """The path of the tracked PyTorch module that was running."""


class Note(NamedTuple):
    """What `track` learns about a block after it was made."""

    role: str | None = None
    module: str | None = None
    node: str | None = None
    """The autograd node that saved it."""


def hide(path: str | os.PathLike[str]) -> None:
    """Makes traces take a file, or all files in a folder, for a library, and name their caller."""
    _add_rule(_prefix_of(path), True)


def show(path: str | os.PathLike[str]) -> None:
    """Makes traces take a file or a folder for the user's own, though it is installed."""
    _add_rule(_prefix_of(path), False)


def show_package(name: str) -> None:
    """As `show`, for the package of a module that runs as the program."""
    package = name.partition(".")[0]
    if package not in _LIBRARIES:
        for path in _locations_of(package):
            show(path)


def _prefix_of(path: str | os.PathLike[str]) -> str:
    if os.fspath(path).startswith("<"):  # code that has no file
        return os.fspath(path)
    return os.path.abspath(path) + (os.sep if os.path.isdir(path) else "")


def _add_rule(prefix: str, library: bool) -> None:
    if dict(path_rules).get(prefix) != library:
        path_rules.append((prefix, library))


def _locations_of(package: str) -> list[str]:
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # a stand-in module with no spec
        return []
    if spec and spec.submodule_search_locations:
        return list(spec.submodule_search_locations)
    return [spec.origin] if spec and spec.origin and spec.has_location else []


@functools.cache
def hide_libraries() -> None:
    installed = [it for it in sys.path if Path(it).name in ("site-packages", "dist-packages")]
    named = [path for package in _LIBRARIES for path in _locations_of(package)]
    generated = "<frozen ", "<eval_with_key>", os.path.join(tempfile.gettempdir(), "torchinductor_")
    for path in (sysconfig.get_path("stdlib"), *installed, *named, *generated):
        hide(path)
    if spec := getattr(sys.modules.get("__main__"), "__spec__", None):
        show_package(spec.name)


def capture() -> Stack:
    """The stack of this call. It can be pickled."""
    hide_libraries()
    return _stack_from(current_stack())


def inherit(stack: Stack) -> None:
    """Names the stack that started this thread or process. It is appended to every stack here that
    has none of the user's frames."""
    inherited_stack.set(stack)


def _stack_from(noted: Any, traced_from: Any = None) -> Stack:
    codes, lines, inherited, _ = noted
    frames = [
        Frame(code.co_filename, max(line, ~line), code.co_name, line < 0)
        for code, line in zip(codes, memoryview(lines).cast("i"))
        if line >= 0 or code.co_name not in _MODULE_CALLS
    ]
    if not _own(frames):
        behind = inherited or (_stack_from(traced_from) if traced_from else ())
        frames += behind[site_index(behind) :] if _own(behind) else ()
    own = _own(frames)  # what lies outside the last of these only launched the program
    return tuple(frames[: own[-1] + 1] if own else frames)


def _own(frames: Stack | list[Frame]) -> list[int]:
    return [index for index, frame in enumerate(frames) if not frame.library]


def site_index(stack: Stack) -> int:
    """The place of the user's innermost frame or, if there is none, of the innermost of all."""
    return next(iter(_own(stack)), 0)


def named(heap: Heap, number: int) -> Origin:
    """What a label number stands for. In a thread that runs only a library's code, the site is
    the line that started the thread or, failing that, the trace."""
    text, noted = heap._labels[number], heap._sites.get(number)
    label = None if text is None else str(text)
    if noted is None:
        return Origin(label)
    stack = _stack_from(noted, heap._traced_from)
    return Origin(label, stack[site_index(stack)].site if stack else None, stack, noted[3])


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
