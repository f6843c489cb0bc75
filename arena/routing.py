"""What `Arena.use` and `Arena.install` do: point a library at an arena, and explain a refusal."""

import opcode
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

from arena import state
from arena._ffi import lib
from arena._shim import refusals
from arena.adapters import scopes
from arena.diagnostics.holders import list_holders
from arena.errors import ArenaExhausted, also

_RAISE = opcode.opmap["RAISE_VARARGS"]


@contextmanager
def use(arena: Any, library: str | None) -> Iterator[Any]:
    earlier = state.raw_stats(arena).refusals
    restore = arena._device.route(arena, _checked(arena, library))
    try:
        yield arena
    except Exception as error:
        raise_if_refused(arena, error, earlier)
        raise
    finally:
        restore()


def install(arena: Any, library: str | None) -> None:
    library = _checked(arena, library)
    arena._device.route(arena, library)
    scopes.make_permanent(library)


def _checked(arena: Any, library: str | None) -> str:
    if lib.pa_is_closed(arena._core):
        raise RuntimeError("use: the arena is closed")
    device = arena._device
    if library is not None and library not in device.libraries:
        place = "a host" if device.host_visible else "a device"
        names = " or ".join(map(repr, device.libraries))
        raise ValueError(f"use: {place} arena serves {names}, not {library!r}")
    return library or device.libraries[0]


def exhausted(arena: Any, request: int) -> ArenaExhausted:
    """The error for the request that the arena has just refused."""
    return _with_holders(arena, state.latest_refusal(arena)._replace(request=request))


def raise_if_refused(arena: Any, error: BaseException, earlier: int = 0) -> None:
    """Raises ArenaExhausted if `error` is a library's way to say that this arena refused it.
    The arena's first `earlier` refusals do not count."""
    torch_error = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    if isinstance(error, ArenaExhausted) or not isinstance(error, MemoryError | torch_error):
        return
    calls = _calls_behind(error)
    for call, core, number, figures in refusals[::-1]:
        if call not in calls:
            continue
        if core != arena._address or number <= earlier:
            return
        refusal = state.Refusal(*figures)
        # The new error gets no local name, which would form a cycle with its traceback.
        if isinstance(error, MemoryError):
            raise _with_holders(arena, refusal) from error
        raise also(torch_error, _with_holders(arena, refusal)) from error


def _calls_behind(error: BaseException) -> list[tuple[int, CodeType, int]]:
    """Each (frame, code, line) of the traceback; none if a `raise` statement made the error."""
    calls, by_statement = [], False
    entry = error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        calls.append((id(entry.tb_frame), code, entry.tb_lineno))
        by_statement = code.co_code[entry.tb_lasti] == _RAISE
        entry = entry.tb_next
    return [] if by_statement else calls


def _with_holders(arena: Any, refusal: state.Refusal) -> ArenaExhausted:
    held: Counter[str] = Counter()
    for holder in list_holders(arena).holders:
        held[holder.name] += holder.nbytes
    return state.exhausted(arena, refusal, held.most_common())
