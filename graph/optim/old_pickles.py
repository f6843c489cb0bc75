"""Brings an optimizer that release 0.1 pickled up to date."""

from __future__ import annotations

from typing import Any

_REPLACED = {"params", "param_groups", "state", "steps", "_choices", "_clips", "_decays", "_fields"}


class Group(dict[str, Any]):
    """A group's options as they were pickled. Its optimizer makes a group of today from it."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.update(fields["_options"])
        self.known = fields["_fixed"] - {"params", "max_grad_norm", "no_decay"}
        """The options of the optimizer, as against keys of the user's own."""
        self.max_grad_norm = float(fields["numbers"][2])


def constructor_arguments(old: dict[str, Any]) -> dict[str, Any]:
    """Those of `Optimizer.__init__` that give it the same groups and options."""
    first = old["param_groups"][0]
    return {
        "params": old["param_groups"],
        "max_grad_norm": first.max_grad_norm if old["_clips"] else None,
        "no_decay": [p for p, decays in old["_decays"].items() if not decays],
        "defaults": {name: first[name] for name in first.known},
    }


def own_fields(old: dict[str, Any]) -> dict[str, Any]:
    """The attributes that a subclass or the user gave it."""
    return {name: it for name, it in old.items() if name not in _REPLACED}
