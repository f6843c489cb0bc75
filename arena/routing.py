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
    restore = arena._device.route(arena, _checked(arena, library))
    try:
        with explaining(arena):
            yield arena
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
    if not device.libraries:
        raise ValueError(f"use: no library allocates on a {device.name} device")
    if library is not None and library not in device.libraries:
        place = "a host" if device.host_visible else "a device"
        names = " or ".join(map(repr, device.libraries))
        raise ValueError(f"use: {place} arena serves {names}, not {library!r}")
    return library or device.libraries[0]


def exhausted(arena: Any, request: int) -> ArenaExhausted:
    """The error for the request that the arena has just refused."""
    return _with_holders(arena, state.latest_refusal(arena)._replace(request=request))


@contextmanager
def explaining(arena: Any) -> Iterator[None]:
    """Turns the error for a request that is refused inside the `with` into ArenaExhausted."""
    earlier = state.raw_stats(arena).refusals
    try:
        yield
    except Exception as error:
        if _refusal_behind(arena, error, earlier):
            raise explained(arena, error) from error
        raise


def explained(arena: Any, error: BaseException) -> BaseException:
    """ArenaExhausted if `error` is a library's way to say that this arena refused; else `error`."""
    refusal = _refusal_behind(arena, error)
    if refusal is None:
        return error
    result = _with_holders(arena, refusal)
    return result if isinstance(error, MemoryError) else also(type(error), result)


def _refusal_behind(arena: Any, error: BaseException, earlier: int = 0) -> state.Refusal | None:
    """The arena's first `earlier` refusals do not count."""
    torch_error = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    if isinstance(error, ArenaExhausted) or not isinstance(error, MemoryError | torch_error):
        return None
    calls = _calls_behind(error)
    for call, core, number, figures in refusals[::-1]:
        if call in calls:
            return state.Refusal(*figures) if core == arena._address and number > earlier else None
    return None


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
    return state.exhausted(arena, refusal, held.most_common(), arena._device.shortage)
