"""The open `use` blocks of each thread and asyncio task. They may end in any order."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from arena._shim import Heap, current_context


class _Scope(NamedTuple):
    key: object
    heap: Heap
    """The libraries hold only its core, and an Arena that is dropped gives its pages back."""
    previous: object
    """The allocator to go back to."""


_open: dict[str, ContextVar[tuple[_Scope, ...]]] = {}


def _scopes_of(library: str) -> ContextVar[tuple[_Scope, ...]]:
    return _open.setdefault(library, ContextVar(library, default=()))


def enter(
    library: str, heap: Heap, swap: Callable[[Any], object], allocator: object
) -> Callable[[], object]:
    """`swap(allocator)` sets the library's allocator for this context, and returns the one before.
    Returns the undoing."""
    variable, key = _scopes_of(library), object()
    variable.set((*variable.get(), _Scope(key, heap, swap(allocator))))
    context = current_context()

    def leave() -> None:
        scopes = list(variable.get())
        index = next((i for i, scope in enumerate(scopes) if scope.key is key), None)
        if index is None:  # an `install` came after it
            return
        previous = scopes.pop(index).previous
        if index == len(scopes):
            swap(previous)
        else:
            scopes[index] = scopes[index]._replace(previous=previous)
        variable.set(tuple(scopes))

    # A generator may be closed by another task or thread than the one that started it.
    return lambda: leave() if current_context() is context else context.run(leave)


def make_permanent(library: str) -> None:
    """The innermost scope will never end, so this lets go of the arenas of those under it."""
    variable = _scopes_of(library)
    variable.set(tuple(scope._replace(previous=None) for scope in variable.get()[-1:]))
