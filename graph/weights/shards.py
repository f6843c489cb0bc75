"""Finds the tensors at a path: one file, an index of shards, or a folder with either."""

from __future__ import annotations

from pathlib import Path, PurePosixPath
from typing import Any

from graph.engines.errors import GraphError
from graph.weights.tensor_file import Stored, parse_json, read_file

_INDEX = ".index.json"
_PREFERRED = "model.safetensors", "model.safetensors.index.json"
_PATTERNS = "*.safetensors.index.json", "*.safetensors"


def read_checkpoint(path: Path) -> tuple[dict[str, Stored], dict[str, Any]]:
    """The tensors by key, and the metadata."""
    path = _file_in(path) if path.is_dir() else path
    return _read_shards(path) if path.name.endswith(_INDEX) else read_file(path)


def _file_in(folder: Path) -> Path:
    for pattern in (*_PREFERRED, *_PATTERNS):
        found = sorted(it for it in folder.glob(pattern) if not it.name.startswith("."))
        if len(found) > 1:
            raise GraphError(f"the folder has {found[0].name} and {found[1].name}: name one file")
        if found:
            return found[0]
    raise GraphError("the folder has no .safetensors file, and no index of them")


def _read_shards(path: Path) -> tuple[dict[str, Stored], dict[str, Any]]:
    index = parse_json(path.read_bytes(), "the index")
    places, metadata = index.get("weight_map"), index.get("metadata") or {}
    if not isinstance(places, dict) or not all(isinstance(it, str) for it in places.values()):
        raise GraphError('the index is damaged: its "weight_map" must give a file for each key')
    if not isinstance(metadata, dict):
        raise GraphError('the index is damaged: its "metadata" is no JSON object')
    shards = {}
    for name in dict.fromkeys(places.values()):
        try:
            shards[name], own = _read_shard(path.parent, name)
        except (GraphError, OSError) as error:
            raise GraphError(f"the shard {name!r}: {error}") from None
        metadata = own | metadata
    if absent := [key for key, name in places.items() if key not in shards[name]]:
        raise GraphError(f"the index puts {absent[0]!r} in {places[absent[0]]!r}, which lacks it")
    unlisted = {key: it for shard in shards.values() for key, it in shard.items()}
    return unlisted | {key: shards[name][key] for key, name in places.items()}, metadata


def _read_shard(folder: Path, name: str) -> tuple[dict[str, Stored], dict[str, str]]:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise GraphError("it lies outside the folder of its index")
    if not (folder / name).is_file():
        raise GraphError("there is no such file: the download may be incomplete")
    return read_file(folder / name)
