"""Saves and loads training state as safetensors. docs/training.md gives the format."""

from __future__ import annotations

import json
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from graph.core.parameter import Parameter
from graph.core.state import State
from graph.engines.errors import GraphError
from graph.engines.launch import Launch
from graph.engines.program import single
from graph.engines.tensor import Tensor
from graph.executor import Graph
from graph.optim import Optimizer
from graph.param_groups import learning_rate
from graph.tensor_files import TensorFile, write_tensors

FORMAT = 1
_OWN = "pinarena/"
_HEADER, _RNG, _OPTIMIZER = "pinarena", f"{_OWN}rng", f"{_OWN}optimizer/"


def save(
    path: str | os.PathLike[str], g: Graph, opt: Optimizer | None = None, metadata: Any = None
) -> None:
    """Writes parameters, running statistics, the dropout counter and the optimizer's state.
    `metadata` is anything that JSON can hold. An earlier file is replaced whole, or not at all."""
    header: dict[str, Any] = {"format": FORMAT, "metadata": {} if metadata is None else metadata}
    if opt is not None:
        rates = [group["lr"] for group in opt.param_groups]
        header["optimizer"] = {"kernel": opt.kernel, "lr": rates if len(rates) > 1 else rates[0]}
        if waiting := sum(step.accumulated for step in opt.steps):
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
        for key, state in _states(g, opt).items()
    }
    write_tensors(Path(path), arrays, {_HEADER: text})


def load(
    path: str | os.PathLike[str], g: Graph, opt: Optimizer | None = None, strict: bool = True
) -> Any:
    """Reads a file from `save`, or any safetensors file by name, and returns its metadata.

    Unless `strict`, names that only the file or only the graph has are passed over. A wrong shape
    is always an error, and an error changes nothing.
    """
    try:
        file = TensorFile(Path(path))
        header = _header(file.metadata)
        states = _match(file.names, header, g, opt, strict)
        rates = _rates(header, opt, strict)
        staged = {key: _staged(file, key, state) for key, state in states.items()}
    except GraphError as error:
        raise GraphError(f"{path}: {error}") from None

    engine, copies = g.engine, []
    for key, state in states.items():
        program = single(None, state.tensor.dtype, (None,))
        copies.append(Launch("map", (state.on(engine),), (staged[key].on(engine),), (program,)))
    engine.commit(copies, [p.version for p in _named(g, opt).values()])
    if opt is not None:
        for group, rate in zip(opt.param_groups, rates):
            group["lr"] = rate
        for step in opt.steps:
            step.drop_accumulated()
    return header["metadata"]


def _plain(item: Any) -> Any:
    if isinstance(item, np.generic | np.ndarray):
        return item.tolist()
    raise TypeError(f"it has a {type(item).__name__}")


def _named(g: Graph, opt: Optimizer | None) -> dict[str, Parameter]:
    """Parameters that share a name are told apart by their order: "w", "w#1", "w#2"."""
    named: dict[str, Parameter] = {}
    repeats: dict[str, int] = {}
    for p in dict.fromkeys([*g.schedule.parameters.values(), *(opt.params if opt else ())]):
        if p.name.startswith(_OWN) or p.name == "__metadata__":
            raise GraphError(f"the name {p.name!r} is reserved: rename that parameter")
        key = p.name
        while key in named:
            repeats[p.name] = repeats.get(p.name, 0) + 1
            key = f"{p.name}#{repeats[p.name]}"
        named[key] = p
    return named


def _states(g: Graph, opt: Optimizer | None) -> dict[str, State]:
    states = {_RNG: g.rng}
    for key, p in _named(g, opt).items():
        states[key] = p.state
        for field, state in (opt.state.get(p, {}) if opt else {}).items():
            states[f"{_OPTIMIZER}{key}/{field}"] = state
    return states


def _header(fields: dict[str, str]) -> dict[str, Any]:
    if _HEADER not in fields:
        return {"metadata": fields}
    try:
        header = json.loads(fields[_HEADER])
        newer = header["format"] > FORMAT
        sound = newer or ("metadata" in header and isinstance(header.get("optimizer", {}), dict))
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


def _match(
    keys: set[str], header: dict[str, Any], g: Graph, opt: Optimizer | None, strict: bool
) -> dict[str, State]:
    states = _states(g, opt)
    if opt is None:
        keys = {key for key in keys if not key.startswith(_OPTIMIZER)}
    elif "optimizer" not in header:
        if strict:
            raise GraphError("it holds no optimizer state: load it without one")
    elif (kernel := header["optimizer"].get("kernel")) != opt.kernel:
        raise GraphError(f"it holds the state of {kernel}, not of {opt.kernel}")
    missing, extra = states.keys() - keys - {_RNG}, keys - states.keys()
    if strict and (missing or extra):
        sides = ("the file lacks", missing), ("the graph lacks", extra)
        found = "; ".join(f"{side} {_listed(names)}" for side, names in sides if names)
        raise GraphError(f"{found}. Use strict=False to load the rest")
    return {key: state for key, state in states.items() if key in keys}


def _rates(header: dict[str, Any], opt: Optimizer | None, strict: bool) -> list[float]:
    """The learning rate of each group, or none."""
    if opt is None or "optimizer" not in header:
        return []
    saved = header["optimizer"].get("lr")
    rates = [learning_rate(rate) for rate in (saved if isinstance(saved, list) else [saved])]
    if len(rates) == len(opt.param_groups):
        return rates
    if strict:
        raise GraphError(
            f"its optimizer has {len(rates)} groups of parameters, not {len(opt.param_groups)}. "
            "Use strict=False to load all but the learning rates"
        )
    return []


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
