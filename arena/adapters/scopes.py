"""The open `use` blocks of each thread and asyncio task. They may end in any order."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from arena._shim import Heap, current_context


class _Scope(NamedTuple):
    key: object
    """None for an `install`, which ends only with the `with` around it."""
    heap: Heap
    """Kept alive here, since the libraries hold only its core, and a dropped Arena purges pages."""
    previous: object
    """The allocator to go back to."""


_open: dict[str, ContextVar[tuple[_Scope, ...]]] = {}


def _scopes_of(library: str) -> ContextVar[tuple[_Scope, ...]]:
    return _open.setdefault(library, ContextVar(library, default=()))


def enter(
    library: str, heap: Heap, swap: Callable[[Any], object], allocator: object
) -> Callable[[], object]:
    """Opens a scope, and returns the function that closes it.

    `swap(allocator)` sets the library's allocator for this context, and returns the one before.
    """
    variable, key = _scopes_of(library), object()
    variable.set((*variable.get(), _Scope(key, heap, swap(allocator))))
    context = current_context()

    def leave() -> None:
        scopes = list(variable.get())
        index = [scope.key for scope in scopes].index(key)
        previous = scopes.pop(index).previous
        if index < len(scopes) and scopes[index].key is None:
            del scopes[index]
        if index == len(scopes):
            swap(previous)
        else:
            scopes[index] = scopes[index]._replace(previous=previous)
        variable.set(tuple(scopes))

    # A generator may be closed by another task or thread than the one that started it.
    return lambda: leave() if current_context() is context else context.run(leave)


def make_permanent(library: str) -> None:
    """Turns the innermost scope into an `install`. It replaces one that lies right under it."""
    variable = _scopes_of(library)
    *outer, scope = variable.get()
    previous = outer.pop().previous if outer and outer[-1].key is None else scope.previous
    variable.set((*outer, _Scope(None, scope.heap, previous)))
