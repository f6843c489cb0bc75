"""Runs an unchanged Python program with its NumPy arrays and PyTorch CPU tensors in an arena."""

import argparse
import os
import sys

from arena import exhaustion, parse_size
from arena.cli import pages, program, summary
from arena.cli.process import Process
from arena.cli.settings import Settings
from arena.diagnostics.recording import MAX_EVENTS

_COVERAGE = (
    "PyTorch is covered if the program imports it, which needs a C++ compiler the first time. "
    "Threads, asyncio tasks and worker processes are covered, forked or spawned, a DataLoader's "
    f"too. {summary.OWN_CAP} {summary.NOT_SEEN}"
)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m arena",
        usage="%(prog)s [options] (script.py | -m module) [args ...]",
        description=__doc__,
        epilog=_COVERAGE,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--capacity", metavar="SIZE", help="a hard cap for each process, such as 512M or '1.5 GiB'")
    add("--poison", action="store_true", help="fill dead and uninitialised arrays with NaN")
    add("--trace", action="store_true", help="name the lines that hold the most memory")
    add(
        "--report",
        metavar="FILE",
        help="draw the memory on a page (.html) or as a Chrome trace (.json); implies --trace",
    )
    add(
        "--max-events",
        metavar="N",
        type=int,
        help=f"the most that --report records of each arena (default {MAX_EVENTS:,})",
    )
    add("-m", dest="module", action="store_true", help="the program is a module")
    add("program", nargs=argparse.REMAINDER, help="the program and its arguments")
    return parser


def settings_from(options: argparse.Namespace) -> Settings:
    if not options.program:
        raise ValueError("name a script, or a module after -m")
    if not options.module and not os.path.exists(options.program[0]):
        raise ValueError(f"cannot open {options.program[0]!r}: no such file")
    if options.max_events is not None and options.report is None:
        summary.say("--max-events does nothing without --report")
    return Settings(
        program=options.program[0],
        is_module=options.module,
        capacity=None if options.capacity is None else parse_size(options.capacity),
        poison=options.poison,
        trace=options.trace or options.report is not None,
        report=None if options.report is None else pages.checked_path(options.report),
        max_events=MAX_EVENTS if options.max_events is None else options.max_events,
    )


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if options.program[:1] == ["--"]:
        del options.program[0]
    try:
        process = Process(settings_from(options))
        process.start_as_main()
    except (ValueError, MemoryError) as error:
        parser.error(str(error))
    sys.argv[:] = options.program
    with exhaustion.explaining(process.arena):
        program.run(options.program[0], options.module)


if __name__ == "__main__":
    main()
