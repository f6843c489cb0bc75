"""Patches the libraries that start threads and processes, and that send their errors back."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from arena import adapters, exhaustion
from arena.adapters import torch
from arena.cli.imports import Action
from arena.core import Arena
from arena.diagnostics import sites


def install(arena: Arena) -> None:
    """Makes this thread allocate in the arena: NumPy now, and PyTorch if it is ever imported."""
    adapters.route(arena, "numpy")
    torch.route(arena)


def cover_threads(arena: Arena) -> None:
    """A new thread starts with an empty context, so each must install the arena itself."""
    start = threading.Thread.start

    @functools.wraps(start)
    def start_on_arena(thread: threading.Thread) -> None:
        stack = sites.capture()

        def enter() -> None:
            install(arena)
            sites.inherit(stack)

        _wrap_run(thread, arena, enter)
        start(thread)

    threading.Thread.start = start_on_arena  # type: ignore[method-assign, assignment]


def _wrap_run(runner: Any, arena: Arena, first: Callable[[], object] = lambda: None) -> None:
    run = runner.run

    def wrapped() -> None:
        vars(runner).pop("run", None)  # or the runner and this closure would form a cycle
        first()
        with exhaustion.explaining(arena):
            run()

    vars(runner)["run"] = wrapped


def for_workers(arena: Arena, initializer: object) -> dict[str, Action]:
    """The patch for each module, by name. A spawned worker unpickles `initializer` before it runs
    any of the program, and the errors of every worker are explained before they are sent."""

    def send_initializer(spawn: Any) -> None:
        prepare = spawn.get_preparation_data
        spawn.get_preparation_data = lambda *args, **options: {
            **prepare(*args, **options),
            "pinarena": initializer,
        }

    def explain_in_run(process: Any) -> None:
        bootstrap = process.BaseProcess._bootstrap

        def bootstrap_and_explain(self: Any, *args: Any, **options: Any) -> int:
            _wrap_run(self, arena)
            return bootstrap(self, *args, **options)

        process.BaseProcess._bootstrap = bootstrap_and_explain

    def explain_in_pool(wrapper: Any) -> None:
        initialise = wrapper.__init__
        wrapper.__init__ = lambda self, error, *rest: initialise(
            self, exhaustion.explained(arena, error), *rest
        )

    def explain_in_data_loader(utils: Any) -> None:
        initialise = utils.ExceptionWrapper.__init__

        def explain(self: Any, exc_info: Any = None, *args: Any, **options: Any) -> None:
            kind, error, traceback = exc_info or sys.exc_info()
            if error is not None:
                error = exhaustion.explained(arena, error)
                kind = type(error)
            initialise(self, (kind, error, traceback), *args, **options)

        utils.ExceptionWrapper.__init__ = explain

    loky = "joblib.externals.loky"
    return {
        "multiprocessing.spawn": send_initializer,
        f"{loky}.backend.spawn": send_initializer,
        "multiprocessing.process": explain_in_run,
        "multiprocessing.pool": lambda it: explain_in_pool(it.ExceptionWithTraceback),
        "concurrent.futures.process": lambda it: explain_in_pool(it._ExceptionWithTraceback),
        f"{loky}.process_executor": lambda it: explain_in_pool(it._ExceptionWithTraceback),
        "torch._utils": explain_in_data_loader,
    }
