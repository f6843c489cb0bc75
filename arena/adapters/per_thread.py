"""Makes an allocator that belongs to a thread, as CuPy's does, follow the running context."""

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from arena._shim import Heap
from arena.adapters import scopes
from arena.errors import ArenaExhausted, also

Allocator = Callable[[int], Any]

_allocator: ContextVar[Allocator | None] = ContextVar("allocator", default=None)


class Library(NamedTuple):
    name: str
    get_allocator: Callable[[], Allocator | None]
    set_allocator: Callable[[Allocator | None], object]
    allocate: Allocator
    """Asks the thread's allocator or, if that is None, the process's."""
    out_of_memory: type[Exception]


class _Dispatcher:
    """Passes each request to the running context's allocator. It is a thread's allocator for as
    long as any route that was made in that thread lasts."""

    def __init__(self, library: Library) -> None:
        self.library, self.previous, self.routes = library, library.get_allocator(), 0
        library.set_allocator(self)

    def __call__(self, nbytes: int) -> Any:
        try:
            return (_allocator.get() or self._outside)(nbytes)
        except ArenaExhausted as error:
            raise also(self.library.out_of_memory, error) from None

    def _outside(self, nbytes: int) -> Any:
        self.library.set_allocator(self.previous)
        try:
            return self.library.allocate(nbytes)
        finally:
            if self.routes:  # else another thread ended the last route, and could not uninstall us
                self.library.set_allocator(self)

    def drop_route(self) -> None:
        self.routes -= 1
        if not self.routes and self.library.get_allocator() is self:
            self.library.set_allocator(self.previous)


def route(library: Library, heap: Heap, allocate: Allocator) -> Callable[[], object]:
    """Makes the library call `allocate`, in this context. The result undoes that."""
    dispatcher = library.get_allocator()
    if not isinstance(dispatcher, _Dispatcher):
        dispatcher = _Dispatcher(library)
    # The route ends when this wrapper dies. Only contexts refer to it, whereas a traceback could
    # keep `allocate` itself alive.
    allocator = functools.partial(allocate)
    dispatcher.routes += 1
    weakref.finalize(allocator, dispatcher.drop_route)
    return scopes.enter(library.name, heap, _swap, allocator)


def _swap(allocator: Allocator | None) -> Allocator | None:
    previous = _allocator.get()
    _allocator.set(allocator)
    return previous
