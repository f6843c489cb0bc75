"""Computes the hashes of an engine's results, and reads and writes the golden ones."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from graph.builder import Builder
from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT32, FLOAT64, bfloat16, is_float
from graph.engines.kernels import KERNELS
from graph.verify.bits import hard_cases, kernel_cases, training
from graph.verify.bits.edge_cases import row_edges
from graph.verify.bits.operands import Case, Maker, Mirror, narrowable

GOLDEN = Path(__file__).with_name("golden.json")

Key = tuple[str, str]  # what ran, and its dtype
Hashes = dict[Key, str]
Results = Iterator[tuple[Key, np.ndarray]]


def read_golden() -> Hashes:
    rows = json.loads(GOLDEN.read_text("utf-8"))
    return {(name, dtype): it for name, row in rows.items() for dtype, it in row.items()}


def lacks(engine: Engine, name: str) -> bool:
    """Whether this is a kernel that only the native engine must have, and `engine` has not."""
    kernel = KERNELS.get(name)
    if kernel is None or not kernel.cpu_only:
        return False
    return not any(engine.supports(name, dtype) for dtype in kernel.dtypes)


def write_golden(hashes: Hashes) -> None:
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for (name, dtype), digest in sorted(hashes.items()):
        rows[name][dtype] = digest
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
    GOLDEN.write_text(f"{{\n{lines}\n}}\n", "utf-8")


def compute(engine: Engine) -> Hashes:
    digests: dict[Key, hashlib._Hash] = defaultdict(hashlib.sha256)
    with np.errstate(all="ignore"):
        for key, array in chain(kernel_results(engine), training_results(engine)):
            digests[key].update(canonical_bytes(array))
    return {key: digest.hexdigest()[:16] for key, digest in digests.items()}


def canonical_bytes(array: np.ndarray) -> bytes:
    """Machines differ in the sign and payload that they give a NaN, so all NaNs count as one."""
    array = np.array(array)
    if is_float(array.dtype):
        array[np.isnan(array)] = np.nan
    return array.tobytes()


def training_results(engine: Engine) -> Results:
    for name, run in training.RUNS.items():
        for dtype in run.dtypes:
            for part, array in training.train(run, dtype, Builder(engine.arena, type(engine))):
                yield (f"{name} {part}", dtype), array


def kernel_results(engine: Engine) -> Results:
    for family in (*kernel_cases.FAMILIES, row_edges, *hard_cases.FAMILIES):
        for case in family(Maker(FLOAT64)):
            yield from _launch(case, engine, set())
        for number, case in enumerate(family(Maker(FLOAT32))):
            yield from _launch(case, engine, set())
            # Cases take turns to narrow all that they may, and each half of that.
            owners = [] if case.formula else [*map(id, narrowable(*case.chain()))]
            if narrowed := (owners, owners[::2], owners[1::2])[number % 3] or owners:
                yield from _launch(case, engine, set(narrowed))


def _launch(first: Case, engine: Engine, narrowed: set[int]) -> Results:
    mirror = Mirror(engine, narrowed)
    for case in first.chain():
        if lacks(engine, case.kernel):
            return
        operands = case.outs, case.ins, case.params
        dtype = bfloat16() if narrowed else KERNELS[case.kernel].check(*operands)
        key = f"{case.kernel} {case.formula or ''}".strip(), dtype.name
        mirror.launch(case.kernel, *operands)
        yield from ((key, mirror.whole(out)[0]) for out in case.outs if out is not None)
