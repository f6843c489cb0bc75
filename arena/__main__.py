"""Runs an unchanged Python program with NumPy allocating in an arena."""

import argparse
import atexit
import builtins
import os
import pkgutil
import runpy
import sys
import threading
import types
from importlib.machinery import SourceFileLoader

from arena import Arena, format_size, parse_size
from arena.diagnostics.program import ProgramRecorder
from arena.diagnostics.recording import MAX_EVENTS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m arena",
        usage="%(prog)s [options] (script.py | -m module) [args ...]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument("--capacity", metavar="SIZE", help="a hard cap, such as 512M or '1.5 GiB'")
    parser.add_argument(
        "--poison", action="store_true", help="fill dead and uninitialised arrays with NaN"
    )
    parser.add_argument(
        "--report", metavar="FILE", help="draw the memory on a page (.html) or as a trace (.json)"
    )
    parser.add_argument(
        "--max-events", metavar="N", type=int, default=MAX_EVENTS, help="the most that it records"
    )
    parser.add_argument("-m", dest="module", action="store_true", help="the program is a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")
    options = parser.parse_args()
    if options.program[:1] == ["--"]:
        del options.program[0]
    if not options.program:
        parser.error("name a script, or a module after -m")
    if not options.module and not os.path.exists(options.program[0]):
        parser.error(f"cannot open {options.program[0]!r}: no such file")
    try:
        capacity = None if options.capacity is None else parse_size(options.capacity)
        options.arena = Arena(capacity, poison=options.poison)
        if options.report is not None:
            recorder = ProgramRecorder(options.report, options.program[0], options.max_events)
            recorder.start(options.arena)
    except (ValueError, MemoryError) as error:
        parser.error(str(error))
    return options


def install_in_new_threads(arena: Arena) -> None:
    """A new thread starts with NumPy's own allocator, so each must install the arena itself."""
    start = threading.Thread.start

    def start_on_arena(thread: threading.Thread) -> None:
        run = thread.run

        def run_on_arena() -> None:
            vars(thread).pop("run", None)  # or the thread and this closure would form a cycle
            arena.install()
            run()

        vars(thread)["run"] = run_on_arena
        start(thread)

    threading.Thread.start = start_on_arena  # type: ignore[method-assign, assignment]


def run_script(path: str) -> None:
    is_file = pkgutil.get_importer(path) is None  # else a folder or a zip, with a __main__.py
    if not sys.flags.safe_path:
        del sys.path[0]
        if is_file:
            sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    if not is_file or path.endswith(".pyc"):
        runpy.run_path(path, run_name="__main__")
        return
    # runpy would leave __file__ relative, and take the module away before the script's threads end.
    path = os.path.abspath(path)
    loader = SourceFileLoader("__main__", path)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(loader.source_to_code(loader.get_data(path), path), vars(module))


def print_summary(arena: Arena, pid: int) -> None:
    if os.getpid() != pid:  # a forked child
        return
    stats = arena.stats()
    print(
        f"arena: {stats.allocs:,} allocations, high water {format_size(stats.high_water)} of "
        f"{format_size(stats.capacity)}, {format_size(stats.live_bytes)} live at exit",
        file=sys.stderr,
    )


def main() -> None:
    options = parse_arguments()
    arena = options.arena
    sys.argv[:] = options.program
    # Registered before the program's own exit handlers, so it runs after them and its threads.
    atexit.register(print_summary, arena, os.getpid())
    install_in_new_threads(arena)
    arena.install()
    with arena.use():  # turns NumPy's MemoryError into ArenaExhausted
        if options.module:
            runpy.run_module(options.program[0], run_name="__main__", alter_sys=True)
        else:
            run_script(options.program[0])


if __name__ == "__main__":
    main()
