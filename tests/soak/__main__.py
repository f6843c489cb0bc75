"""Runs each part in a process of its own. The part `large` needs about 18 GiB of memory."""

import argparse
import subprocess
import sys
import time
from pkgutil import resolve_name

PARTS = {
    "uncompiled": "soak.graph_loops:uncompiled",
    "compiled": "soak.graph_loops:compiled",
    "compile_step": "soak.torch_loops:whole_step",
    "backend": "soak.torch_loops:backend",
    "faults": "soak.graph_faults:on_the_cpu",
    "device_faults": "soak.graph_faults:on_devices",
    "torch_faults": "soak.torch_faults:every_path",
    "graphs": "soak.fuzzing:graphs",
    "calls": "soak.fuzzing:calls",
    "large": "soak.large:large",
}


def main():
    parser = argparse.ArgumentParser(prog="python -m soak", description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="run this part, in this process")
    parser.add_argument("--skip", choices=PARTS, nargs="*", default=[])
    options = parser.parse_args()
    if options.only:
        resolve_name(PARTS[options.only])()
        print(f"{options.only}: passed in {time.process_time():.0f} CPU-seconds\n")
        return
    command, names = [sys.executable, "-u", "-m", "soak", "--only"], PARTS.keys() - options.skip
    if failed := [it for it in PARTS if it in names and subprocess.call([*command, it])]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
