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
    """A thread's allocator, for as long as some context has a route that was made in it."""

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
            if self.routes:  # else the last was dropped in another thread, so we leave now
                self.library.set_allocator(self)

    def drop_route(self) -> None:
        self.routes -= 1
        if not self.routes and self.library.get_allocator() is self:
            self.library.set_allocator(self.previous)


def route(library: Library, heap: Heap, allocate: Allocator) -> Callable[[], object]:
    """Makes the library call `allocate`, in this context. Returns the undoing."""
    dispatcher = library.get_allocator()
    if not isinstance(dispatcher, _Dispatcher):
        dispatcher = _Dispatcher(library)
    # Only contexts refer to this object, whereas a traceback could refer to the function.
    allocator = functools.partial(allocate)
    dispatcher.routes += 1
    weakref.finalize(allocator, dispatcher.drop_route)
    return scopes.enter(library.name, heap, _swap, allocator)


def _swap(allocator: Allocator | None) -> Allocator | None:
    previous = _allocator.get()
    _allocator.set(allocator)
    return previous
