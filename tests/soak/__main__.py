"""Runs each part in a process of its own. The part `large` needs about 18 GiB of memory."""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pkgutil import resolve_name

MOST_AT_ONCE = 4
PARTS = {
    "graphs": "soak.fuzzing:graphs",
    "calls": "soak.fuzzing:calls",
    "uncompiled": "soak.graph_loops:uncompiled",
    "compiled": "soak.graph_loops:compiled",
    "compile_step": "soak.torch_loops:whole_step",
    "backend": "soak.torch_loops:backend",
    "faults": "soak.graph_faults:on_the_cpu",
    "device_faults": "soak.graph_faults:on_devices",
    "torch_faults": "soak.torch_faults:every_path",
    "large": "soak.large:large",
}


def passes(part):
    command = sys.executable, "-u", "-m", "soak", "--only", part
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(done.stdout, end="", flush=True)
    return done.returncode == 0


def main():
    parser = argparse.ArgumentParser(prog="python -m soak", description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="run this part, in this process")
    parser.add_argument("--skip", choices=PARTS, nargs="*", default=[])
    options = parser.parse_args()
    if options.only:
        resolve_name(PARTS[options.only])()
        print(f"{options.only}: passed in {time.process_time():.0f} CPU-seconds\n")
        return
    names = [it for it in PARTS if it not in options.skip]
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_AT_ONCE)) as pool:
        failed = [name for name, passed in zip(names, pool.map(passes, names)) if not passed]
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
