"""The `poisoned_arena` fixture, under the name that pytest's `-p` takes in a source tree."""

from _pinarena.pytest_plugin import poisoned_arena, pytest_runtest_call

__all__ = ["poisoned_arena", "pytest_runtest_call"]
