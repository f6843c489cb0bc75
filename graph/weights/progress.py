"""Saves and loads the counters of compiled steps, and the gradients that they have accumulated."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graph.compile.update.window import NUMBERS, Progress, sum_spec
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.engines.errors import warn_user
from graph.engines.tensor import Spec
from graph.optim.base import Optimizer
from graph.weights.header import RNG, STEPS


def steps_to_save(
    opts: Sequence[Optimizer], keys: Mapping[Parameter, str], rng: State
) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """The header's entries, and their tensors."""
    saved = {p for it in opts for p in it.params}
    states = {p.state: key for p, key in keys.items()} | {rng: RNG}
    entries: list[dict[str, Any]] = []
    arrays: dict[str, np.ndarray] = {}
    for record in {it.step: it for opt in opts for it in opt.progress()}.values():
        if not saved.issuperset(record.trainable):
            if record.calls:
                _warn(f"{record.calls} waiting calls are not saved: give all of their optimizers")
            continue
        if record.calls and record.ranks > 1:
            _warn("each rank has waiting calls of its own: save on each, or just after an update")
        start = f"{STEPS}{len(entries)}/"
        arrays |= {f"{start}sum/{keys[p]}": it for p, it in record.sums.items()}
        arrays |= {
            f"{start}before/{states[s]}": it for s, it in record.before.items() if s in states
        }
        entry = {name: getattr(record, name) for name in NUMBERS}
        entries.append(entry | {"trainable": {keys[p]: it for p, it in record.trainable.items()}})
    return entries, arrays


def steps_to_load(
    entries: Sequence[dict[str, Any]],
    opts: Sequence[Optimizer],
    keys: Mapping[Parameter, str],
    rng: State,
    read: Callable[[str, Spec], np.ndarray | None],
) -> list[Progress]:
    """`read` gives a copy of a tensor in this shape and dtype, if the file has it."""
    by_key = {keys[p]: p for it in opts for p in it.params if p in keys}
    states = {key: p.state for p, key in keys.items()} | {RNG: rng}
    records = []
    for at, entry in enumerate(entries):
        if not (entry["trainable"] and by_key.keys() >= entry["trainable"].keys()):
            if entry["calls"]:
                _warn(f"{entry['calls']} waiting calls are not loaded: they had other parameters")
            continue
        trainable = {by_key[key]: it for key, it in entry["trainable"].items()}
        sums = {p: read(f"{STEPS}{at}/sum/{keys[p]}", sum_spec(p)) for p in trainable}
        before = {
            it: read(f"{STEPS}{at}/before/{key}", it.tensor.spec) for key, it in states.items()
        }
        fields = {name: entry[name] for name in NUMBERS}
        fields["sums"], fields["before"] = _present(sums), _present(before)
        records.append(Progress(step=object(), trainable=trainable, **fields))
    return records


def resume_steps(opts: Sequence[Optimizer], records: Sequence[Progress]) -> None:
    """The steps that exist claim their records, in the order that they were compiled. The other
    records stay with the optimizers, for steps that are compiled later."""
    for it in opts:
        it.unclaimed[:] = [r for r in records if not r.trainable.keys().isdisjoint(it.params)]
    for group in dict.fromkeys(group for it in opts for group in it.compiled_steps):
        group.drop_accumulated()
        group.claim()
        group.resumed.changed()


def _present(arrays: dict[Any, np.ndarray | None]) -> dict[Any, np.ndarray]:
    return {key: it for key, it in arrays.items() if it is not None}


def _warn(message: str) -> None:
    warn_user(f"under accumulate, {message}", RuntimeWarning)
