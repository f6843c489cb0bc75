"""Makes the ArenaExhausted for a refused request, whether the arena or a library reports it."""

import opcode
import resource
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, NamedTuple

from arena import state
from arena._ffi import ffi, lib
from arena._shim import refusals
from arena.diagnostics.holders import list_holders
from arena.errors import ArenaExhausted, also
from arena.sizes import format_size

_RAISE = opcode.opmap["RAISE_VARARGS"]
_QUOTED_HOLDERS = 5


class Refusal(NamedTuple):
    """An arena at the moment when it refused a request."""

    request: int
    live_bytes: int
    retained_bytes: int
    free_bytes: int
    largest_hole: int


def exhausted(arena: Any, request: int) -> ArenaExhausted:
    """The error for the request that the arena has just refused."""
    latest = ffi.new("pa_refusal *")
    lib.pa_get_refusal(arena._core, latest)
    refusal = Refusal._make(getattr(latest, name) for name in Refusal._fields)
    return _error_for(arena, refusal._replace(request=request))


def cannot_reserve(capacity: int) -> MemoryError:
    """The error for an arena that the system refused. A capacity of 0 is no cap."""
    what = f"a capacity of {format_size(capacity)}" if capacity else "address space"
    return MemoryError(f"Arena: cannot reserve {what}: {_system_refusal()}")


# ---- A library's own error ----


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
    result = _error_for(arena, refusal)
    return result if isinstance(error, MemoryError) else also(type(error), result)


def _refusal_behind(arena: Any, error: BaseException, earlier: int = 0) -> Refusal | None:
    """The refusal that made a library raise `error`, if this arena made one.

    The allocators note the Python frame and line of each refusal in `refusals`, and the error's
    traceback leads to the same. The arena's first `earlier` refusals do not count.
    """
    torch_error = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    if isinstance(error, ArenaExhausted) or not isinstance(error, MemoryError | torch_error):
        return None
    calls = _calls_behind(error)
    for call, core, number, sizes in refusals[::-1]:
        if call in calls:
            return Refusal(*sizes) if core == arena._address and number > earlier else None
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


# ---- The message ----


def _error_for(arena: Any, refusal: Refusal) -> ArenaExhausted:
    held: Counter[str] = Counter()
    for holder in list_holders(arena).holders:
        held[holder.name] += holder.nbytes
    error = ArenaExhausted()
    error.request, _, error.retained_bytes, error.free_bytes, error.largest_hole = refusal
    error.capacity = state.raw_stats(arena).capacity
    error.holders = tuple(held.most_common(_QUOTED_HOLDERS))
    error.args = (_message(arena, error, refusal.live_bytes),)
    return error


def _message(arena: Any, error: ArenaExhausted, live_bytes: int) -> str:
    def size(nbytes: int) -> str:
        """A size that rounds to the request's is given exactly, or it would seem to be enough."""
        text = format_size(nbytes)
        exact = text == format_size(error.request) and 1024 <= nbytes < 2**64
        return f"{text} ({nbytes} bytes)" if exact else text

    grows = lib.pa_mapped_bytes(arena._core) < error.capacity
    shortage = arena._device.shortage() if grows else None
    cap = "no cap" if grows else f"capacity {size(error.capacity)}"
    lines = [
        f"cannot allocate {size(error.request)} in an arena with {cap}: "
        f"{format_size(live_bytes)} live, {size(error.free_bytes)} free, "
        f"{format_size(error.retained_bytes)} retained, largest hole {size(error.largest_hole)}."
    ]
    if error.holders:
        lines.append("Top holders:")
        lines += [f"  {format_size(nbytes):>10}  {name}" for name, nbytes in error.holders]
    cannot_grow = f"The arena cannot grow: {shortage or _system_refusal()}."
    lines.append(cannot_grow if grows else _cause(error, arena._alignment))
    if error.retained_bytes:
        lines.append("The next reset releases the retained bytes.")
    bound = "limit" if grows else "capacity"
    remedy = "trim the device's other arenas and pools" if shortage else f"raise the {bound}"
    lines.append(f"Use a smaller batch, hold fewer arrays, or {remedy}.")
    return "\n".join(lines)


def _cause(error: ArenaExhausted, alignment: int) -> str:
    request, free = error.request, error.free_bytes
    rounded = -(-max(request, 1) // alignment) * alignment
    if request > error.capacity:
        return "The request is larger than the whole capacity."
    if rounded <= free:
        return "Enough bytes are free, but not in one piece."
    if request <= free:
        return f"A block is rounded up to a multiple of {alignment} bytes, here to {rounded}."
    if rounded <= free + error.retained_bytes:
        return "Too few bytes are free, because dead blocks are retained."
    return f"The arena is full: it is {format_size(request - free)} short."


def _system_refusal() -> str:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return "the system refused to map that much memory"
    return (
        f"the process may map only {format_size(limit)} in all (ulimit -v), "
        "and too little of that is left"
    )
