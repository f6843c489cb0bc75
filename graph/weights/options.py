"""Writes an optimizer's options to a header, and reads them back for its groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from graph.core.parameter import Parameter
from graph.engines.dtypes import DTYPE_NAMES, kind_of, named
from graph.engines.errors import GraphError, warn_user
from graph.optim.base import Optimizer
from graph.optim.fused import Adam, AdamW
from graph.optim.groups import SHARED, Group, Options, is_number
from graph.weights.header import Header

Entry = dict[str, Any]
_ABSENT = object()


def optimizer_entry(opt: Optimizer, keys: Mapping[Parameter, str]) -> Entry:
    return {
        "kind": _kind(opt),
        "max_grad_norm": opt.max_grad_norm,
        "no_decay": [keys[p] for p in opt.no_decay],
        "groups": [
            {"params": [keys[p] for p in group["params"]], "options": _saved_options(group)}
            for group in opt.param_groups
        ],
    }


def _kind(opt: Optimizer) -> str:
    if isinstance(opt, Adam) and not isinstance(opt, AdamW):
        return type(opt).__name__  # Adam has AdamW's kernel, but decays weights in another way
    return opt.kernel or type(opt).__name__


def _saved_options(group: Group) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name in [name for name in group if name != "params"]:
        try:
            options |= _encoded({name: group[name]})["dict"]
        except TypeError as error:
            if name in group.altered:  # otherwise the constructor will set it again
                warn_user(f"the option {name!r} is not saved, since {error}", UserWarning)
    return options


def _encoded(option: Any) -> Any:
    """A tuple is a JSON list. Any other collection is an object, whose one key is its type."""
    if isinstance(option, str | bool | None):
        return option
    if is_number(option):
        return int(option) if isinstance(option, Integral) else float(option)
    if type(option) is tuple:
        return [*map(_encoded, option)]
    if type(option) is list:
        return {"list": [*map(_encoded, option)]}
    if type(option) is dict and all(isinstance(key, str) for key in option):
        return {"dict": {key: _encoded(it) for key, it in option.items()}}
    if isinstance(option, np.ndarray) and kind_of(option.dtype) in "fiub":
        return {"array": [option.dtype.name, option.shape, option.ravel().tolist()]}
    raise TypeError(f"JSON cannot hold a {type(option).__name__}")


def _decoded(saved: Any) -> Any:
    match saved:
        case [*items]:
            return tuple(map(_decoded, items))
        case {"list": [*items]}:
            return [*map(_decoded, items)]
        case {"dict": dict(fields)}:
            return {key: _decoded(it) for key, it in fields.items()}
        case {"array": [str(dtype), [*shape], [*items]]} if dtype in (*np.sctypeDict, *DTYPE_NAMES):
            if kind_of(named(dtype)) in "fiub":
                return np.array(items, dtype).reshape(shape)
        case str() | bool() | float() | None:
            return saved
        case int():
            float(saved)  # raises if it is too large for an update to read
            return saved
    raise ValueError("it is of no known form")


def options_to_load(
    header: Header, opts: Sequence[Optimizer], keys: Mapping[Parameter, str], strict: bool
) -> list[list[Options]]:
    """The saved options for each group of each optimizer. `keys` has the file's key for each
    parameter that is in it."""
    if not (opts and header["optimizers"]):
        if opts:
            _refuse("it holds no optimizer state", "load it without one", strict)
        return []
    if header["format"] == 1:
        return _by_position(header["optimizers"], opts, strict)
    places = {
        key: (entry, group)
        for entry in header["optimizers"]
        for group in entry["groups"]
        for key in group["params"]
    }
    return [
        _by_parameter(
            opt, {p: keys[p] for p in opt.params if keys.get(p) in places}, places, strict
        )
        for opt in opts
    ]


def _by_parameter(
    opt: Optimizer, keys: dict[Parameter, str], places: dict[str, tuple[Entry, Entry]], strict: bool
) -> list[Options]:
    entries = _once_each([places[key][0] for key in keys.values()])
    _check_kinds(sorted({entry["kind"] for entry in entries}) or [_kind(opt)], [opt])
    limits = [{"max_grad_norm": entry["max_grad_norm"]} for entry in entries]
    shared = _agreed(limits, "parameters of one optimizer", strict)
    exempt = {key for entry in entries for key in entry["no_decay"]}
    shared["no_decay"] = frozenset(
        [*(p for p in opt.no_decay if p not in keys), *(p for p in keys if keys[p] in exempt)]
    )
    changes: list[Options] = []
    for at, group in enumerate(opt.param_groups):
        saved = _once_each([places[keys[p]][1] for p in group["params"] if p in keys])
        options = _agreed([it["options"] for it in saved], f"parameters of group {at}", strict)
        changes.append(_checked(options) | shared)
    return changes


def _by_position(
    entries: list[Entry], opts: Sequence[Optimizer], strict: bool
) -> list[list[Options]]:
    _check_kinds([entry["kind"] for entry in entries], opts)
    changes: list[list[Options]] = []
    for entry, opt in zip(entries, opts):
        saved, count = entry["groups"], len(opt.param_groups)
        if len(saved) != count:
            cause = f"its optimizer has {len(saved)} groups of parameters, not {count}"
            _refuse(cause, "use strict=False to load all but their options", strict)
        changes.append([it["options"] for it in saved] if len(saved) == count else [])
    return changes


def _check_kinds(saved: list[str], opts: Sequence[Optimizer]) -> None:
    if saved != (ours := [*map(_kind, opts)]):
        raise GraphError(
            f"it holds the state of {' and '.join(saved)}, not of {' and '.join(ours)}"
        )


def _agreed(saved: list[dict[str, Any]], what: str, strict: bool) -> dict[str, Any]:
    """The options that all of them have alike."""
    options = {}
    for name in dict.fromkeys(name for it in saved for name in it):
        first, *others = [it.get(name, _ABSENT) for it in saved]
        if all(it == first for it in others):
            options[name] = first
        else:
            cause = f"{what} were saved with different values of {name!r}"
            _refuse(cause, "group them as they were, or use strict=False", strict)
    return options


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    decoded = {}
    for name, saved in options.items():
        try:
            if name in ("params", *SHARED):
                raise ValueError("no group has it")
            decoded[name] = _decoded(saved)
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise GraphError(f"its option {name!r} is damaged: {error}") from None
    return decoded


def _refuse(cause: str, advice: str, strict: bool) -> None:
    if strict:
        raise GraphError(f"{cause}: {advice}")
    warn_user(f"load: {cause}, so the optimizer keeps its own", UserWarning)


def _once_each(items: list[Entry]) -> list[Entry]:
    return [*{id(it): it for it in items}.values()]
