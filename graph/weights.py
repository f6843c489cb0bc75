"""Saves and loads training state as safetensors. docs/training.md gives the format."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from graph.compile.update import Updaters
from graph.core.context import copy_program
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.engines.errors import GraphError
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor
from graph.executor import Graph
from graph.optim import Optimizer
from graph.optim.header import optimizers_header, options_to_load
from graph.parameter_names import keys_to_load, keys_to_save
from graph.tensor_files import TensorFile, write_tensors

FORMAT = 1
_OWN = "pinarena/"
_HEADER, _RNG, _OPTIMIZER = "pinarena", f"{_OWN}rng", f"{_OWN}optimizer/"

Optimizers = Optimizer | Sequence[Optimizer] | None


def save(
    path: str | os.PathLike[str], g: Graph, opt: Optimizers = None, metadata: Any = None
) -> None:
    """Writes parameters, running statistics, the random counter and the state of `opt`, which
    may be a list. `metadata` is anything that JSON can hold. An earlier file is replaced whole, or
    not at all."""
    header: dict[str, Any] = {"format": FORMAT, "metadata": {} if metadata is None else metadata}
    if opts := _as_list(opt):
        header |= optimizers_header(opts)
        if waiting := sum(
            step.accumulated for step in {s for it in opts for s in it.compiled_steps}
        ):
            warnings.warn(
                f"the gradients of {waiting} accumulated calls are not saved: "
                "save just after an update to resume exactly",
                stacklevel=2,
            )
    try:
        text = json.dumps(header, default=_plain)
    except (TypeError, ValueError) as error:
        raise GraphError(f"metadata must be something that JSON can hold: {error}") from None
    arrays = {
        key: state.array if isinstance(state.array, np.ndarray) else state.read()
        for key, state in _states(_named(g, opts), g, opts).items()
    }
    write_tensors(Path(path), arrays, {_HEADER: text})


def load(
    path: str | os.PathLike[str], g: Graph, opt: Optimizers = None, strict: bool = True
) -> Any:
    """Reads a file from `save`, or any safetensors file by name, and returns its metadata.

    Unless `strict`, names that only the file or only the graph has are passed over. A wrong shape
    is always an error, and an error changes nothing.
    """
    opts = _as_list(opt)
    with ExitStack() as undo:
        try:
            file = TensorFile(Path(path))
            header = _header(file.metadata)
            # The options come first, since they may decide what state there is.
            for it, options in zip(opts, options_to_load(header, opts, strict)):
                undo.enter_context(it.setting(options))
            states = _match(file, g, opts, strict)
            staged = {key: _staged(file, key, state) for key, state in states.items()}
        except GraphError as error:
            raise GraphError(f"{path}: {error}") from None

        engine, copies = g.engine, []
        for key, state in states.items():
            outs, ins = (state.on(engine),), (staged[key].on(engine),)
            copies.append(Launch("map", outs, ins, (copy_program(state.tensor.dtype),)))
        engine.commit(copies, [p.version for p in _named(g, opts).values()])
    for it in opts:
        for step in it.compiled_steps:
            step.drop_accumulated()
    return header["metadata"]


def _as_list(opt: Optimizers) -> list[Optimizer]:
    return [] if opt is None else Updaters(opt).members


def _plain(item: Any) -> Any:
    if isinstance(item, np.generic | np.ndarray):
        return item.tolist()
    raise TypeError(f"it has a {type(item).__name__}")


def _named(g: Graph, opts: list[Optimizer]) -> dict[str, Parameter]:
    parameters = [*g.schedule.parameters.values(), *(p for it in opts for p in it.params)]
    named = keys_to_save(parameters, g.schedule.parameter_names)
    if reserved := [key for key in named if key.startswith(_OWN) or key == "__metadata__"]:
        raise GraphError(f"the name {reserved[0]!r} is reserved: rename that parameter")
    return named


def _states(named: dict[str, Parameter], g: Graph, opts: list[Optimizer]) -> dict[str, State]:
    states, fields = {_RNG: g.rng}, {p: own for it in opts for p, own in it.state.items()}
    for key, p in named.items():
        states[key] = p.state
        for field, state in fields.get(p, {}).items():
            states[f"{_OPTIMIZER}{key}/{field}"] = state
    return states


def _header(fields: dict[str, str]) -> dict[str, Any]:
    if _HEADER not in fields:
        return {"metadata": fields}
    try:
        header = json.loads(fields[_HEADER])
        newer = header["format"] > FORMAT
        sound = newer or "metadata" in header
    except (ValueError, TypeError, KeyError):
        sound = False
    if not sound:
        raise GraphError("its pinarena header is damaged")
    if newer:
        raise GraphError(
            f"it has format {header['format']}, and this release reads up to {FORMAT}: "
            "upgrade pinarena"
        )
    return header


def _match(file: TensorFile, g: Graph, opts: list[Optimizer], strict: bool) -> dict[str, State]:
    named, optional = keys_to_load(_named(g, opts), file, _HEADER in file.metadata)
    states = _states(named, g, opts)
    keys = {key for key in file.names if opts or not key.startswith(_OPTIMIZER)}
    missing, extra = states.keys() - keys - {_RNG} - optional, keys - states.keys() - optional
    if strict and (missing or extra):
        of_state = all(key.startswith(_OPTIMIZER) for key in extra)
        ours = "the optimizer lacks" if of_state else "the graph lacks"
        sides = ("the file lacks", missing), (ours, extra)
        found = "; ".join(f"{side} {_listed(names)}" for side, names in sides if names)
        raise GraphError(f"{found}. Use strict=False to load the rest")
    return {key: state for key, state in states.items() if key in keys}


def _listed(names: set[str]) -> str:
    shown = sorted(names, key=lambda name: (name.startswith(_OWN), name))[:4]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return ", ".join(map(repr, shown)) + more


def _staged(file: TensorFile, key: str, state: State) -> State:
    shape, dtype = state.tensor.spec
    if (stored := file.shape(key)) != shape:
        raise GraphError(f"{key!r} has shape {stored}, not {shape}")
    staged = State((), dtype)
    staged.tensor = Tensor.of(file.array(key, dtype))
    return staged
