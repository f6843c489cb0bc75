"""A bump arena with counted pins, for training loops in NumPy, CuPy and PyTorch."""

from arena._shim import Block, Label, Pin
from arena.core import Arena
from arena.diagnostics.recording import Recording
from arena.diagnostics.report import Report
from arena.embedding import get_include, get_library
from arena.errors import ArenaExhausted, ArenaWarning, ResetForbiddenError, StaleBlockError
from arena.sizes import format_size, parse_size
from arena.state import POISON, Stats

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
