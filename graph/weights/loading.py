"""`load`: it checks all that it will read, and only then changes anything."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graph.core.access import ids
from graph.core.context import copy_program
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.core.transaction import (
    Access,
    begin_commit,
    declare,
    declared,
    run_to_the_end,
    transaction,
)
from graph.engines.arrays import check_cast
from graph.engines.base import Engine
from graph.engines.dtypes import is_float, is_narrow
from graph.engines.errors import GraphError, listed, warn_user
from graph.engines.tensor import Shape, Spec, Tensor
from graph.executor import Graph
from graph.optim import Optimizer
from graph.optim.state import MASTER
from graph.weights.arguments import Optimizers, checked
from graph.weights.header import GRAD, OPTIMIZER, OWN, Header, read_header
from graph.weights.matching import Match
from graph.weights.options import options_to_load
from graph.weights.progress import resume_steps, steps_to_load
from graph.weights.renaming import Rename
from graph.weights.shards import read_checkpoint
from graph.weights.tensor_file import Stored

Action = Callable[[], object]


class Loaded(dict[str, Any]):
    """A file's metadata, with what the load passed over."""

    missing: list[str]
    """The graph's and the optimizer's keys that got no value."""
    unexpected: list[str]
    """The file's keys that nothing took."""
    mismatched: dict[str, tuple[Shape, Shape]]
    """For each key of `missing` that the file has in another shape: that shape, and the graph's."""


@transaction(declared, one_caller=False)
def load(
    path: str | os.PathLike[str],
    g: Graph,
    opt: Optimizers = None,
    strict: bool = True,
    *,
    prefix: str = "",
    rename: Rename = None,
) -> Any:
    """Reads a file from `save`, or any safetensors file, index of shards or folder by name. It
    returns the metadata, as a `Loaded` if that is a dict. An error changes nothing.

    `prefix` is removed from the file's keys. Then `rename`, a dict or a function, gives a key or a
    module its name here, or None to leave it out. Unless `strict`, whatever only one side has, or
    has in another shape, is passed over, with a warning if the graph goes without. A load of
    nothing is refused even then.

    A parameter keeps its dtype: a tensor of that dtype loads bit for bit, and any other float is
    converted. One key is enough for a tied parameter, `num_batches_tracked` may be absent, and
    nothing is unpickled. Parameters that share a name are paired in their order of creation. If
    they seem to have changed places the load is refused, so name them, or pair them with `rename`.

    With no `opt`, the random counter is restored only to a graph with the same seed. With `opt`,
    the seed is restored too, and each option goes to the group that now holds those parameters.
    Calls that were waiting for an update go to a step with the same optimizers, `accumulate` and
    use of `weight`, whether it is compiled before or after the load. If another step updates first,
    they are dropped with a warning.
    """
    path, opts, naming = checked("load", path, g, opt)
    declare(Access(writes=ids([*naming.named.values(), g.rng])))
    undo: list[Action] = [it.options_restorer() for it in opts]
    try:
        try:
            tensors, metadata = read_checkpoint(path)
            header, namings = read_header(metadata, tensors), [naming]
            if header["format"] and naming.named.keys() != _weights_in(tensors, header):
                namings += g.keys.earlier_namings(g.schedule, naming.named.values())
            match = Match(tensors, metadata, header, namings, prefix, rename)
            # The options come first, since they may decide what state there is.
            for it, options in zip(opts, options_to_load(header, opts, match.keys, strict)):
                it.set_options(options)
            resumed = opts if header["optimizers"] else []
            states, resets = _match_state(match, tensors, resumed)
            _report(path, match, strict)
            actions = _weight_actions(match, states, g, header, bool(resumed))
            actions += resets + _training_actions(match, tensors, g, header, opts)
        except GraphError as error:
            raise GraphError(f"{path}: {error}") from None
        begin_commit()
        run_to_the_end([undo.clear, *actions])
    finally:
        run_to_the_end(undo)
    if not isinstance(header["metadata"], dict):
        return header["metadata"]
    result = Loaded(header["metadata"])
    result.missing, result.unexpected = match.missing, match.unexpected
    result.mismatched = match.mismatched
    return result


def _weights_in(tensors: Mapping[str, Stored], header: Header) -> set[str]:
    return {*(key for key in tensors if not key.startswith(OWN)), *header["omitted"]}


def _match_state(
    match: Match, tensors: Mapping[str, Stored], opts: list[Optimizer]
) -> tuple[dict[State, Stored], list[Action]]:
    """Pairs the optimizers' state with the file's tensors, for the parameters that load, and lists
    in `match` the keys that only one side has. It also returns actions that reset the state of each
    bfloat16 parameter that was saved with none."""
    states: dict[str, State] = {}
    found: dict[State, Stored] = {}
    resets: list[Action] = []
    loaded = {OPTIMIZER + match.keys[p] for p in match.found} if opts else set()
    for p, opt in {p: it for it in opts for p in it.params if p in match.found}.items():
        start = OPTIMIZER + match.keys[p]
        if count := tensors.get(f"{start}/step"):
            count.verify()
        if not opt.state[p] and (count is None or not count.array().any()):
            loaded.discard(start)  # it is frozen, and stays without state
        elif is_narrow(p.dtype) and count is None:
            resets.append(partial(opt._restart_state, p))
        else:
            states |= {f"{start}/{field}": it for field, it in opt._ensure_state(p).items()}
            if is_narrow(p.dtype) and f"{start}/{MASTER}" not in tensors:
                found[states.pop(f"{start}/{MASTER}")] = match.found[p]
    match.missing += [key for key in states if key not in tensors]
    match.unexpected += [k for k in tensors if k not in states and k.rpartition("/")[0] in loaded]
    return found | {state: tensors[key] for key, state in states.items() if key in tensors}, resets


def _report(path: Path, match: Match, strict: bool) -> None:
    shapes = [f"{key!r} has shape {a}, not {b}" for key, (a, b) in match.mismatched.items()]
    causes = shapes[:2] + [f"{len(shapes) - 2} more shapes differ"] * (len(shapes) > 2)
    if absent := [key for key in match.missing if key not in match.mismatched]:
        causes.append(f"the file lacks {listed(absent)}")
    extra = []
    if match.unexpected:
        of_state = all(key.startswith(OPTIMIZER) for key in match.unexpected)
        extra = [f"the {'optimizer' if of_state else 'graph'} lacks {listed(match.unexpected)}"]
    if not match.found and match.missing:
        raise GraphError(f"nothing would load: {'; '.join(causes + extra)}. {_advice(match)}")
    if strict and (causes or extra):
        raise GraphError(f"{'; '.join(causes + extra)}. Use strict=False to load the rest")
    if causes:
        warn_user(f"{path}: {'; '.join(causes)}. These keep the values that they had", UserWarning)


def _advice(match: Match) -> str:
    names = {*match.missing}
    for key in match.unexpected:
        for at in [at + 1 for at, letter in enumerate(key) if letter == "."]:
            if key[at:] in names:
                return f"Try prefix={key[:at]!r}"
    return "Use prefix= or rename= to match the keys"


def _weight_actions(
    match: Match, states: dict[State, Stored], g: Graph, header: Header, resumes: bool
) -> list[Action]:
    states = states | {p.state: it for p, it in match.found.items()}
    for state, stored in states.items():
        _check(stored, state.tensor.spec)
    actions: list[Action] = [partial(_raise_version, p) for p in match.found]
    actions += [partial(_write, g.engine, state, stored) for state, stored in states.items()]
    # Unless an optimizer is resumed too, a graph with another seed keeps its own random counter.
    if header["rng"] and (resumes or header["rng"][0] == g.rng.read()[0]):
        actions.append(partial(g.rng.write, header["rng"]))
    return actions


def _training_actions(
    match: Match, tensors: Mapping[str, Stored], g: Graph, header: Header, opts: list[Optimizer]
) -> list[Action]:
    """Replaces each `.grad`, and the gradients that steps have accumulated, with the file's."""

    def read(key: str, like: Spec) -> np.ndarray | None:
        if key not in tensors:
            return None
        _check(tensors[key], like)
        return tensors[key].array().astype(like.dtype)

    if not opts:
        return []
    records = steps_to_load(header["steps"], opts, match.keys, g.rng, read)
    actions: list[Action] = [partial(resume_steps, opts, records)]
    if header["format"] > 1 and header["optimizers"]:
        for p in [p for it in opts for p in it.params if p in match.found]:
            actions.append(
                partial(setattr, p, "grad", read(GRAD + match.keys[p], p.state.tensor.spec))
            )
    return actions


def _check(stored: Stored, like: Spec) -> None:
    (shape, dtype), key = like, stored.key
    if stored.shape != shape:
        raise GraphError(f"{key!r} has shape {stored.shape}, not {shape}")
    stored.verify()
    # Integers for a float parameter are quantised weights, which mean nothing without their scales.
    # Floats for an integer buffer are allowed, since casting a whole state dict casts its counters.
    if stored.is_float != is_float(dtype) and (is_float(dtype) or key.startswith(OWN)):
        raise GraphError(f"{key!r} is stored as {stored.dtype}, which cannot be read as {dtype}")
    if not is_float(dtype):
        check_cast(stored.array(), dtype, repr(key))
        if stored.dtype == "U64" and (stored.array() >> 63).any():
            raise GraphError(f"{key!r} holds {stored.array().max()}, which does not fit int64")
        if key.startswith(OPTIMIZER) and key.endswith("/step") and (stored.array() < 0).any():
            raise GraphError(f"{key!r} counts updates, but is {stored.array()}")
    elif stored.dtype == "F64" and dtype.itemsize < 8:
        stored.array().astype(dtype)  # so that NumPy warns of an overflow before anything changes


def _write(engine: Engine, state: State, stored: Stored) -> None:
    array, dtype = stored.array(), state.tensor.dtype
    on_host = engine.location == state.location == "cpu"
    # A kernel copies with every thread, but it would round bfloat16 again and change a NaN's bits.
    if on_host and array.dtype == dtype and array.flags.aligned and not is_narrow(dtype):
        engine.launch("map", (state.tensor,), (Tensor.of(array),), (copy_program(dtype),))
    else:
        with np.errstate(all="ignore"):
            state.write(array)


def _raise_version(p: Parameter) -> None:
    p.version.cell.value += 1
