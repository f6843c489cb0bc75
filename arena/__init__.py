"""A bump arena with counted pins, for training loops in NumPy, CuPy and PyTorch."""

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
