"""The cases of growth.py. Each takes an arena and a size, and returns the work to be measured."""

from collections.abc import Callable

from arena import Arena

Run = Callable[[], object]
"""If it has an arena of its own, it returns the bytes that it used there."""
Case = Callable[[Arena, int], Run]
Cases = dict[str, tuple[Case, int, str]]
"""By name: the case, its usual size, and the unit of that."""
