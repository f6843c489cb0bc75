"""Finds each parameter's tensor in a file, whatever the file calls it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from graph.core.parameter import Buffer, Parameter
from graph.core.parameter_keys import Naming, Role, doubtful_keys, look_alikes, name_in
from graph.engines.errors import GraphError, listed, warn_user
from graph.engines.tensor import Shape
from graph.weights.header import OWN, Header
from graph.weights.renaming import Rename, renamed
from graph.weights.tensor_file import Stored


class Match:
    """Pairs parameters with tensors. `namings` are the sets of keys that the graph may have been
    saved under, and the first that shares the most keys with the file is used."""

    def __init__(
        self,
        tensors: Mapping[str, Stored],
        metadata: Mapping[str, Any],
        header: Header,
        namings: list[Naming],
        prefix: str,
        rename: Rename,
    ) -> None:
        self.keys: dict[Parameter, str] = {}
        """The file's key for each parameter that it has, or has left out on purpose."""
        self.found: dict[Parameter, Stored] = {}
        self.missing: list[str] = []
        self.mismatched: dict[str, tuple[Shape, Shape]] = {}
        """By name, the file's shape and the graph's."""
        self._stored = stored = {key: it for key, it in tensors.items() if not key.startswith(OWN)}
        # A file keeps a tied tensor once, and its metadata leads there from the other keys.
        aliases = {
            alias: key
            for alias, key in metadata.items()
            if isinstance(key, str) and key in stored and alias not in stored
        }
        names, used, paired = renamed([*stored, *aliases, *header["omitted"]], prefix, rename)
        naming = max(namings, key=lambda it: len(it.roles.keys() & names.keys()))

        free = names.keys() - naming.roles.keys()
        others = {p: sorted(free & {*p.place.state_dict_keys()}) for p in naming.named.values()}
        claims = Counter(name for own in others.values() for name in own)
        for name, p in naming.named.items():
            own = [name] * (name in names) + [it for it in others[p] if claims[it] == 1]
            keys = [*dict.fromkeys(aliases.get(names[it], names[it]) for it in own)]
            used.update(keys)
            self._take(name, p, keys)
        self.unexpected = [key for key in stored if key not in used and not _is_counter(key)]

        found = {name: self.found[p].key for name, p in naming.named.items() if p in self.found}
        unpaired = {name for name, key in found.items() if key not in paired}
        if header["roles"] is None:
            self._warn_of_order(naming, names, unpaired)
        else:
            _check_roles(naming, names, header["roles"], unpaired)

    def _take(self, name: str, p: Parameter, keys: list[str]) -> None:
        """`keys` are all that the file has for it, which are several only if it is tied."""
        if not keys:
            self.missing += [] if isinstance(p, Buffer) and p.optional else [name]
            return
        tensors = [self._stored[key] for key in keys if key in self._stored]
        if not tensors:
            self.keys[p] = keys[0]
        elif (first := tensors[0]).shape != p.shape:
            self.mismatched[name] = first.shape, p.shape
            self.missing.append(name)
        else:
            self.keys[p], self.found[p] = first.key, first
            for other in tensors[1:]:
                _check_equal(first, other)

    def _warn_of_order(self, naming: Naming, names: dict[str, str], loaded: set[str]) -> None:
        """A file with no roles cannot tell `w` from `w#1` but by their order of creation. That is
        in doubt if the file and the graph have different numbers of such parameters."""
        stored = self._stored
        theirs = look_alikes({name: stored[k].shape for name, k in names.items() if k in stored})
        for group, own in look_alikes({key: it.shape for key, it in naming.roles.items()}).items():
            if len(own) != len(theirs.get(group, own)) and not loaded.isdisjoint(own):
                warn_user(
                    f"load: the file has {len(theirs[group])} parameters like {own[0]!r}, and the "
                    f"graph has {len(own)}, so only their order of creation pairs them",
                    UserWarning,
                )
                return


def _check_roles(
    naming: Naming, names: dict[str, str], saved: dict[str, Any], loaded: set[str]
) -> None:
    """Refuses a numbered key that may mean another parameter in the file."""
    roles = {name: saved[key] for name, key in names.items() if key in saved}
    theirs = {name: Role(tuple(it[0]), *it[1:]) for name, it in roles.items()}
    doubts = doubtful_keys(naming.roles, theirs)
    if name := min(loaded & doubts.keys(), default=None):
        raise GraphError(
            f"it is not clear which of its {listed(names[it] for it in doubts[name])} is this "
            f"graph's {name!r}: the layers have no names of their own, and are not created and "
            "used as they were when saved. Pair them with rename={key in the file: key here}, "
            "and for later files name the layers or put them in one Module"
        )


def _is_counter(key: str) -> bool:
    """A batch norm's count, for which a graph that calls `ops.batch_norm` has no buffer."""
    return name_in(key).rpartition(".")[2] == "num_batches_tracked"


def _check_equal(first: Stored, second: Stored) -> None:
    first.verify()
    second.verify()
    if not np.array_equal(first.array(), second.array(), equal_nan=True):
        raise GraphError(f"{first.key!r} and {second.key!r} are tied, but their values differ")
