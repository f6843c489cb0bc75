"""`save`: what goes into a file."""

from __future__ import annotations

import json
import os
from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from graph.core.access import ids, statistics
from graph.core.parameter import Buffer, Parameter
from graph.core.state import State
from graph.core.transaction import Access, declare, declared, transaction
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec
from graph.executor import Graph
from graph.ops.arguments import check_bool
from graph.weights.arguments import Optimizers, checked
from graph.weights.header import FORMAT, GRAD, HEADER, OPTIMIZER
from graph.weights.options import optimizer_entry
from graph.weights.progress import steps_to_save
from graph.weights.tensor_file import Source, write_file


@transaction(declared, one_caller=False)
def save(
    path: str | os.PathLike[str],
    g: Graph,
    opt: Optimizers = None,
    metadata: Any = None,
    *,
    trainable_only: bool = False,
) -> None:
    """Writes parameters, buffers and the random counter. With `opt`, which may be a list, it adds
    all else that the run needs to go on: options, state, and gradients that wait for an update.

    `metadata` is anything that JSON can hold. `trainable_only` leaves out the frozen parameters,
    but for those that the graph itself updates. Such a file loads strictly, over the base weights
    that you have loaded first.

    It writes only the parameters that `g` uses or `opt` holds. It never writes modes,
    `requires_grad`, attributes of nodes and optimizers, or options that are functions or other
    objects. An earlier file is replaced whole, or not at all: the data goes to `.NAME.partial`
    beside it, which is then renamed. The next save removes a partial file that a kill has left.
    """
    path, opts, (named, roles) = checked("save", path, g, opt)
    keys = {p: key for key, p in named.items()}
    declare(Access(reads=ids([*keys, g.rng])))
    kept = {p: key for p, key in keys.items() if opts or not isinstance(p, Buffer) or p.persistent}
    if check_bool(trainable_only, "save: trainable_only"):
        updated = {*g.schedule.updates, *statistics(g.schedule)}
        kept = {p: key for p, key in kept.items() if p.requires_grad or p in updated}

    steps, arrays = steps_to_save(opts, keys, g.rng)
    tensors = {
        key: Source(Spec(it.shape, it.dtype), partial(np.asarray, it)) for key, it in arrays.items()
    }
    for p, own in [item for it in opts for item in it.state.items() if item[0] in kept]:
        tensors |= {f"{OPTIMIZER}{kept[p]}/{field}": _source(it) for field, it in own.items()}
        if p.grad_state is not None and p.grad_waits:
            tensors[GRAD + kept[p]] = _source(p.grad_state)
    tensors |= {key: _source(p.state) for p, key in kept.items()}
    header = {
        "format": FORMAT,
        "metadata": {} if metadata is None else metadata,
        "rng": g.rng.read(),
        "roles": roles,
        "omitted": [key for p, key in keys.items() if p not in kept],
        "optimizers": [optimizer_entry(it, keys) for it in opts],
        "steps": steps,
    }
    try:
        text = json.dumps(header, default=_plain, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise GraphError(f"metadata must be something that JSON can hold: {error}") from None

    # Hugging Face's readers insist on "format", and "pt" means the layout that our layers have.
    fields = _aliases(kept, named) | {"format": "pt", HEADER: text}
    write_file(path, tensors, fields)


def _source(state: State) -> Source:
    return Source(state.tensor.spec, state.on_host)


def _aliases(kept: dict[Parameter, str], named: dict[str, Parameter]) -> dict[str, str]:
    """The other keys of tied parameters, as `safetensors.torch.save_model` records them."""
    pairs = [(other, key) for p, key in kept.items() for other in {*p.place.state_dict_keys()}]
    claims = Counter(other for other, _ in pairs)
    tied = {key for key, count in Counter(key for _, key in pairs).items() if count > 1}
    return {
        other: key
        for other, key in sorted(pairs)
        if key in tied and claims[other] == 1 and other not in named
    }


def _plain(item: Any) -> Any:
    if isinstance(item, np.generic | np.ndarray):
        return item.tolist()
    raise TypeError(f"it has a {type(item).__name__}")
