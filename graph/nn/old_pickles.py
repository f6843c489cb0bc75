"""Brings a layer that release 0.1 pickled up to date."""

from __future__ import annotations

from typing import Any

from graph.core.parameter import Buffer


def added_fields(kind: type, old: dict[str, Any]) -> dict[str, Any]:
    """The attributes that layers of this class have gained since, with their values."""
    bases = {it.__name__ for it in kind.__mro__ if it.__module__.startswith("graph.nn.")}
    shape = _shape(old)
    added: dict[str, Any] = {}
    if "Linear" in bases:
        added = {"out_features": shape[0], "in_features": shape[1]}
    elif "Embedding" in bases:
        added = {"num_embeddings": shape[0], "embedding_dim": shape[1], "padding_idx": None}
    elif "LayerNorm" in bases:
        added = {"normalized_shape": shape, "elementwise_affine": True}
    elif "Conv2d" in bases:
        added = {"out_channels": shape[0], "in_channels": shape[1] * old["groups"]}
        added |= {"kernel_size": shape[2:], "padding_mode": "zeros"}
    elif "BatchNorm2d" in bases:
        tracks = old["running_mean"] is not None
        added = {"num_features": shape[0], "affine": old["weight"] is not None}
        added |= {"track_running_stats": tracks, "num_batches_tracked": None}
        for p in (old["running_mean"], old["running_var"]) if tracks else ():
            p.__class__ = Buffer  # in place, since the pickle may hold it elsewhere too
            p.persistent, p.is_counter = True, False
    return {name: it for name, it in added.items() if name not in old}


def _shape(old: dict[str, Any]) -> tuple[Any, ...]:
    """A batch norm may have no parameter to tell its size."""
    shapes = [getattr(old.get(name), "shape", None) for name in ("weight", "running_mean")]
    return shapes[0] or shapes[1] or (None,)
