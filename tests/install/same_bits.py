"""Holds kernels that the installed engines cannot run here to the golden hashes, or writes those.

same_bits.py BYTES COMMAND...   the launch server that COMMAND starts, with vectors of BYTES
same_bits.py --emulated-cuda
same_bits.py --write
"""

import sys

from environments import ROOT, require

from graph.engines import default_engine
from graph.verify.bits import hashes
from graph.verify.bits.command import check_bits, why_excluded

sys.path.append(str(ROOT / "tests"))


def write():
    reason = why_excluded(default_engine())
    require(not reason, reason)
    hashes.write_golden(hashes.compute(default_engine()))
    print(f"wrote {hashes.GOLDEN}")


def check_emulated_cuda():
    from support.emulator.device import emulated

    with emulated():
        require(check_bits("cuda"), "the CUDA kernels do not give the golden hashes")


def check_server(width, *command):
    from support.remote_engine import remote_engine

    with remote_engine(*command) as engine:
        require(engine.vector_bytes == int(width), f"it has {engine.vector_bytes}-byte vectors")
        require(check_bits(engine), f"{command[-1]} does not give the golden hashes")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--write"]:
            write()
        case ["--emulated-cuda"]:
            check_emulated_cuda()
        case [width, *command] if command:
            check_server(width, *command)
        case _:
            sys.exit(__doc__)
