"""python -m graph.verify HARNESS: exits with 0 only if every report passes."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from graph import verify
from graph.engines.dtypes import FLOAT_NAMES
from graph.verify.bits.command import check_bits
from graph.verify.report import Report, Reports, write_reports

# Each is called as harness(ops, **options). `ops` is a list of names, or None for all. The options
# are those that the user gave, among engine, dtype, profile, arena and seed.
HARNESSES: dict[str, Callable[..., Report | Sequence[Report]]] = {
    "gradcheck": verify.gradcheck,
    "oracle": verify.oracle,
    "parity": verify.parity,
    "invariance": verify.invariance,
    "ulp": verify.ulp,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m graph.verify", description=verify.__doc__)
    commands = parser.add_subparsers(dest="harness", required=True)
    for name, harness in HARNESSES.items():
        summary = (harness.__doc__ or "").split("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        add = command.add_argument
        add("--op", action="extend", nargs="+", help="an op's name, or module:record; default all")
        add("--engine", help="native (the default), numpy, stress, cuda or wgpu")
        add("--dtype", choices=FLOAT_NAMES)
        add("--profile", help="the contract that provenance must meet, such as native_f32")
        add("--arena", metavar="CAPACITY", help="a cap on the candidate's arena, such as 64MiB")
        add("--seed", type=int)
        add("--json", metavar="PATH", type=Path, help="where to write the list of reports")
    bits = commands.add_parser("bits", help=check_bits.__doc__, description=check_bits.__doc__)
    bits.add_argument("--engine", help="native (the default) or cuda")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = {
        key: given for key, given in vars(parser.parse_args(argv)).items() if given is not None
    }
    harness, ops, path = options.pop("harness"), options.pop("op", None), options.pop("json", None)
    try:
        if harness == "bits":
            return 0 if check_bits(**options) else 1
        if path:
            write_reports([], path)  # so a bad path fails early, and no earlier report remains
        outcome = HARNESSES[harness](ops, **options)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    reports = Reports([outcome] if isinstance(outcome, Report) else outcome)
    if path:
        write_reports(reports, path)
    print(reports)
    return 0 if reports.ok else 1


if __name__ == "__main__":
    sys.exit(main())
