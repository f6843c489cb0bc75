"""What the compiler's passes that save memory gain and cost, beside PyTorch.

    head   a linear head and its cross-entropy, in tiles
    deep   updates during backward
    table  updates of only the rows that were looked up

It needs the `bench` extra.
"""

import argparse
import os

from machine import describe_machine
from memory import deep, head, table

PARTS = {"head": head.report, "deep": deep.report, "table": table.report}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parts = parser.parse_args().only
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiets PyTorch's profiler
    print(describe_machine(["torch"]), flush=True)
    for name in parts:
        PARTS[name]()


if __name__ == "__main__":
    main()
