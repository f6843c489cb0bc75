"""Holds an engine on this machine to the golden hashes.

They cover every kernel and elementwise function, and short training runs of a GPT, a ResNet and an
LSTM from their initial weights. On x86-64 the generic kernels are outside the promise unless they
were built with `CFLAGS=-mfma`, since they otherwise round a multiply-add twice.
"""

from __future__ import annotations

import sys

from arena import Arena
from graph.engines.base import Engine
from graph.engines.errors import GraphError
from graph.verify.bits import hashes
from graph.verify.engine_under_test import EngineChoice, engine_class


def why_excluded(engine: Engine) -> str | None:
    """Why the promise of the same bits does not cover this engine here, if it does not."""
    facts = engine.provenance()
    if facts["engine"] == "native" and not facts["portable_bits"]:
        return (
            f"The {facts['isa']} kernels of this build have no fused multiply-add, so they round "
            "twice where other machines round once. On x86-64, the promise needs AVX2 or FMA."
        )
    if not facts.get("portable_bits"):
        return f"The {facts['engine']} engine has its own order of sums and its own functions."
    if sys.float_info.min / 2 == 0:
        return "This thread flushes subnormal numbers to zero: some library has set that CPU mode."
    return None


def check_bits(engine: EngineChoice = "native") -> bool:
    """Checks that this machine gives the same bits as every other."""
    kind = engine_class(engine)
    try:
        candidate = kind(Arena(device=kind.device))
    except (ImportError, RuntimeError, GraphError) as error:
        print(f"{kind.name}: the engine did not start, so nothing was compared.\n{error}")
        return False
    facts = candidate.provenance()
    where = ", ".join(str(facts[key]) for key in ("engine", "device", "isa") if facts.get(key))
    if reason := why_excluded(candidate):
        print(f"{where}: outside the promise of the same bits, so nothing was compared.\n{reason}")
        return False
    golden, got = hashes.read_golden(), hashes.compute(candidate)
    cases = sorted(key for key in golden | got if not hashes.lacks(candidate, key[0]))
    different = [key for key in cases if got.get(key) != golden.get(key)]
    for key in different:
        print(f"DIFFERS  {key[0]} in {key[1]}: expected {golden.get(key)}, got {got.get(key)}")
    print(f"{where}: {len(cases) - len(different)} of {len(cases)} golden hashes match")
    return not different
