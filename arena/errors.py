"""What an arena raises and warns."""

import copyreg
import functools


class ArenaExhausted(MemoryError):
    """A request did not fit under the capacity. The arena is still usable.

    `holders` lists the labels that hold the most live bytes, as (label, bytes) pairs. When
    PyTorch or CuPy made the request, the error is that library's `OutOfMemoryError` as well.

    The sizes are those at the refusal, and `free_bytes` counts the room above the offset as well as
    holes. The holders are the five largest that were still live when the error was made.
    """

    request: int = 0
    capacity: int = 0
    free_bytes: int = 0
    retained_bytes: int = 0
    largest_hole: int = 0
    holders: tuple[tuple[str, int], ...] = ()


class StaleBlockError(RuntimeError):
    """A block was used after a free or a reset had killed it."""


class ResetForbiddenError(RuntimeError):
    """`reset` was called inside `no_reset`, and killed nothing."""


class ArenaWarning(RuntimeWarning):
    """A likely mistake that did no harm, such as an unpin with no pin, or a pin left standing."""


def reset_forbidden() -> ResetForbiddenError:
    return ResetForbiddenError(
        "reset: a thread is inside `with arena.no_reset()`, so nothing was killed. "
        "Reset after it has left."
    )


def also(library_error: type, error: ArenaExhausted) -> ArenaExhausted:
    """A copy of `error` that an `except` for the library's class catches too."""
    copy = _joined_with(library_error)(*error.args)
    vars(copy).update(vars(error))
    return copy


class _Joined(type):
    """The metaclass of errors with two bases. Those classes are made at run time, so pickle cannot
    find them by name, and is told below how to make them again."""


@functools.cache
def _joined_with(library_error: type) -> _Joined:
    # CuPy's OutOfMemoryError overrides these two, to take three sizes in place of a message.
    methods = {"__init__": MemoryError.__init__, "__reduce__": MemoryError.__reduce__}
    return _Joined("ArenaExhausted", (ArenaExhausted, library_error), methods)


copyreg.pickle(_Joined, lambda joined: (_joined_with, joined.__bases__[1:]))
