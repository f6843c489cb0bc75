"""Our header in a file's metadata: its keys, its schema, and the migration from format 1.

`rng` is the seed and the random counter. `roles` says how the graph used each key, and `omitted`
lists the keys that were left out on purpose. Format 1 has no checksums or roles, and keeps `rng` in
a tensor.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from graph.engines.errors import GraphError
from graph.weights.tensor_file import CHECKSUMS, Stored, parse_json

FORMAT = 2
HEADER, OWN = "pinarena", "pinarena/"
RNG, OPTIMIZER, GRAD, STEPS = f"{OWN}rng", f"{OWN}optimizer/", f"{OWN}grad/", f"{OWN}steps/"
Header = dict[str, Any]


def _is_count(item: Any) -> bool:
    return type(item) is int and 0 <= item < 2**63


def _is_number(item: Any) -> bool:
    return type(item) is float or (type(item) is int and abs(item) < 2**63)


def _is_nonnegative(item: Any) -> bool:
    return _is_number(item) and 0 <= item < math.inf


def _is_role(item: Any) -> bool:
    return (
        type(item) is list
        and len(item) == 5
        and _fits(item[0], [_is_count])
        and _fits(item[1:], [int])
    )


_NONE = type(None)
# A schema is a type, a predicate, a tuple of alternatives, a list that holds the schema of every
# item, or a dict of fields. The field `str` stands for all keys.
_SCHEMA = {
    "metadata": object,
    "rng": lambda item: _fits(item, [_is_count]) and len(item) == 2,
    "roles": {str: _is_role},
    "omitted": [str],
    "optimizers": [
        {
            "kind": str,
            "max_grad_norm": (_NONE, _is_nonnegative),
            "no_decay": [str],
            "groups": [{"params": [str], "options": dict}],
        }
    ],
    "steps": [
        {
            **dict.fromkeys(["accumulate", "calls", "skipped", "rank", "ranks"], _is_count),
            **dict.fromkeys(["weight", "grad_norm"], (_NONE, _is_number)),
            "trainable": {str: bool},
        }
    ],
}
_RATE = _NONE, _is_nonnegative
_OPTIMIZER_1 = {"kernel": str, "lr": (*_RATE, [_RATE])}


def read_header(metadata: Mapping[str, Any], tensors: dict[str, Stored]) -> Header:
    """The header in the present format, also for a file of format 1 or of another library, which
    has format 0. A field that such a file lacks is None or empty."""
    bare: Header = {"format": 0, "rng": None, "roles": None}
    bare |= {"omitted": [], "optimizers": [], "steps": []}
    if HEADER not in metadata:
        return bare | {"metadata": {**metadata}}
    _check(metadata, {HEADER: str})
    header = parse_json(metadata[HEADER], "its pinarena header")
    _check(header, {"format": lambda item: type(item) is int and item > 0})
    if header["format"] > FORMAT:
        raise GraphError(
            f"it has format {header['format']}, and this release reads up to {FORMAT}: "
            "upgrade pinarena"
        )
    if header["format"] == 1:
        return bare | _migrated(header, tensors.pop(RNG, None))
    if CHECKSUMS not in metadata:
        raise GraphError("its pinarena header is damaged: the checksums are missing")
    _check(header, _SCHEMA)
    if not all(it["calls"] < it["accumulate"] for it in header["steps"]):
        raise GraphError("its pinarena header is damaged: a step has too many calls waiting")
    return header


def _migrated(header: Header, rng: Stored | None) -> Header:
    """Format 1 knows only each group's learning rate, and groups only by their positions."""
    entries = [header["optimizer"]] if "optimizer" in header else header.get("optimizers", [])
    _check(header | {"optimizer": entries}, {"metadata": object, "optimizer": [_OPTIMIZER_1]})
    optimizers = []
    for entry in entries:
        rates = entry["lr"] if isinstance(entry["lr"], list) else [entry["lr"]]
        groups = [{"options": {} if lr is None else {"lr": lr}} for lr in rates]
        optimizers.append({"kind": entry["kernel"], "groups": groups})
    if rng is not None and (rng.dtype, rng.shape) != ("I64", (2,)):
        raise GraphError(f"{RNG!r} is damaged: it must be two int64")
    key = None if rng is None else rng.array().tolist()
    _check({"rng": key}, {"rng": (_NONE, _SCHEMA["rng"])})
    return {"format": 1, "metadata": header["metadata"], "optimizers": optimizers, "rng": key}


def _check(item: Mapping[str, Any], schema: Mapping[str, Any]) -> None:
    for field, part in schema.items():
        if field not in item or not _fits(item[field], part):
            raise GraphError(f"its pinarena header is damaged, at {field!r}")


def _fits(item: Any, schema: Any) -> bool:
    if isinstance(schema, tuple):
        return any(_fits(item, choice) for choice in schema)
    if isinstance(schema, list):
        return isinstance(item, list) and all(_fits(part, schema[0]) for part in item)
    if isinstance(schema, dict):
        if not isinstance(item, dict):
            return False
        fields = dict.fromkeys(item, schema[str]) if str in schema else schema
        return all(key in item and _fits(item[key], part) for key, part in fields.items())
    return isinstance(item, schema) if isinstance(schema, type) else schema(item)
