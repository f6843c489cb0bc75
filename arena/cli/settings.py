"""What the command line asked for. A spawned worker gets a copy."""

from dataclasses import dataclass
from pathlib import Path


@dataclass
class Settings:
    program: str
    is_module: bool
    capacity: int | None
    poison: bool
    trace: bool
    report: Path | None
    max_events: int
    folder: Path | None = None
    """Where workers leave their statistics and recordings. It is made when the first one starts."""
