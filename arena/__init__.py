"""A bump arena with counted pins, for training loops in NumPy, CuPy and PyTorch.

Blocks. A block's size is rounded up to 64 bytes (256 on wgpu, 512 on CUDA), an empty one's too. A
step block lives until `free` or `reset`. An adopted block lives until its owner frees it, and no
reset touches it, because libraries keep arrays that the user never sees. An array over a dead block
is not guarded: it reads and writes whatever has been put at its address since. Arrays take any
dtype that holds no Python objects.

Resets. The bytes that a reset kills under its highest survivor are retained until the next reset.
That one frees them even if the pin still stands, or else a loop that always has a pin at its reset
would grow at every step. A reset takes time in proportion to the blocks above the lowest step block
that is not exempt.

Pins. `pin`, `unpin` and `free` ignore memory that is not the arena's. Freeing a pinned block takes
effect at its last unpin. If a reset comes first, a step block instead dies at the first reset after
that unpin, even if it was exempt. A block takes up to 2**32 - 1 pins.

Giving memory back. A host page with no live block goes back to the system after `decay` seconds,
and then reads as zero. Pages that the program has come back for wait twice the longest pause after
which it did so, up to a pause of 300 times `decay`, so a loop of slow steps keeps them. Only `trim`
gives back the first 2 MiB, pieces under 64 KiB, or anything while `poison` is on. On a GPU `decay`
does nothing. Under `ulimit -v`, an arena with no capacity takes address space only as it fills.

Speed. All threads share an arena's one lock, so more of them allocate no faster. Loops of very
small arrays are a little slower under `use`, since NumPy looks up a custom allocator in a context
variable. `np.zeros` must clear a recycled page, and poison writes every byte of every array.
"""

try:
    from arena._shim import Block, Label, Pin
    from arena.core import Arena
    from arena.diagnostics.recording import Recording
    from arena.diagnostics.report import Report
    from arena.embedding import get_include, get_library
    from arena.errors import ArenaExhausted, ArenaWarning, ResetForbiddenError, StaleBlockError
    from arena.sizes import format_size, parse_size
    from arena.state import POISON, Stats
except Exception as error:
    from _pinarena.conflicts import raise_if_taken

    raise_if_taken("arena")
    if isinstance(error, ModuleNotFoundError) and error.name == "arena._shim":
        raise ImportError(
            f"pinarena cannot import its package 'arena': {__path__[0]} has no compiled modules "
            "for this Python. If that is a checkout, run `make setup` there and use its .venv, or "
            "start Python in another folder to use an installed pinarena."
        ) from None
    raise

__all__ = [
    "POISON",
    "Arena",
    "ArenaExhausted",
    "ArenaWarning",
    "Block",
    "Label",
    "Pin",
    "Recording",
    "Report",
    "ResetForbiddenError",
    "StaleBlockError",
    "Stats",
    "format_size",
    "get_include",
    "get_library",
    "parse_size",
]
