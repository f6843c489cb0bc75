"""Reads a call to a compiled step: its arguments, and the modes of PyTorch that surround it."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from graph.engines import _kernels
from graph.torch.errors import Refused
from graph.torch.step import snapshot
from graph.torch.step.snapshot import Fact
from graph.torch.tensors.arrays import values_of
from graph.torch.tensors.dtypes import autocast_problem, tensor_problem
from graph.torch.trace.nesting import Nesting, flatten, is_argument

describe = partial(_kernels.dlpack_arguments, torch.Tensor, "requires_grad")
"""For `(args, kwargs)` of the commonest kinds: a key that is equal for like calls, and what
`arrays_of` would give. For any others, None."""
_saved_tensor_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, False)


def leaves_of_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], optimized: Container[int]
) -> tuple[list[Any], Nesting]:
    """`optimized` has the ids of the optimizer's parameters. Those are no inputs, even as
    arguments: the trace captures them."""

    def is_input(item: Any) -> bool:
        return is_argument(item) and not (id(item) in optimized and item.requires_grad)

    leaves, nesting = flatten((args, kwargs), is_input)
    for at, it in enumerate(leaves):
        if isinstance(it, torch.Tensor) and (problem := tensor_problem(it)):
            raise Refused(f"tensor {at} of the arguments {problem}")
    return leaves, nesting


def arrays_of(leaves: Sequence[Any]) -> list[Any]:
    return [as_input(it) if isinstance(it, torch.Tensor) else np.array(float(it)) for it in leaves]


def as_input(t: torch.Tensor) -> Any:
    """An array, or for a tensor on a GPU the tensor itself, until a graph is about to read it."""
    return values_of(t) if t.is_cpu else t


def check_modes(trains: bool) -> None:
    if problem := autocast_problem():
        raise Refused(problem)
    if torch._C._functorch.peek_interpreter_stack() is not None:
        raise Refused("a compiled step cannot run under torch.func, as in vmap: call it outside")
    if forward_ad._current_level >= 0:
        raise Refused(
            "forward-mode AD is on, and a compiled step would drop the tangents: call the step "
            "outside dual_level()"
        )
    if trains and _saved_tensor_hooks() is not None:
        raise Refused(
            "saved-tensor hooks are on, and a compiled step would not call them: to save memory, "
            "give it a memory_budget, and in place of Arena.track read step.plan"
        )


def mode_facts(trains: bool, device: torch.device) -> Iterator[Fact]:
    """While these hold, so does a trace, and `check_modes` need not be asked again."""
    any_device = torch._C._is_any_autocast_enabled  # it is quicker to ask
    yield snapshot.result(
        partial(autocast_problem, device) if any_device() else any_device, "autocast"
    )
    yield snapshot.entry(vars(forward_ad), "_current_level", "forward-mode AD")
    yield snapshot.result(torch.get_default_dtype, "the default dtype")
    yield snapshot.result(_saved_tensor_hooks if trains else torch.is_grad_enabled, "the grad mode")
