"""Our optimizers, working in place on the state tensors of PyTorch's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import _get_scalar_dtype

from arena.devices import address_of
from graph import optim
from graph.core.state import State
from graph.engines.base import Engine
from graph.engines.dtypes import INT64, is_narrow
from graph.engines.errors import GraphError
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor
from graph.optim.base import Gradients
from graph.optim.state import MASTER
from graph.torch.step import snapshot
from graph.torch.step.optimizers.counts import Count
from graph.torch.step.optimizers.upper_halves import upper_halves, whole_floats
from graph.torch.step.parameters import Borrowed, dense_order
from graph.torch.step.snapshot import Fact
from graph.torch.tensors.arrays import array_of
from graph.torch.tensors.devices import wait_for_pytorch
from graph.torch.tensors.dtypes import CPU, computed_in

Tensors = dict[str, torch.Tensor]
_increment_version = torch._C._increment_version


class Mirror(optim.Optimizer):
    """One of our optimizers, whose state is the tensors in `theirs.state`.

    PyTorch makes a parameter's state at its first update. A plan needs that memory earlier, so new
    tensors wait here until an update has really written them.
    """

    params: list[Any]

    def __init__(
        self, theirs: Any, groups: list[list[Borrowed]], max_grad_norm: float | None
    ) -> None:
        super().__init__([{"params": it} for it in groups], max_grad_norm=max_grad_norm)
        self._theirs = theirs
        self._planned: set[Borrowed] = set()
        self._waiting: dict[Borrowed, tuple[int, Tensors]] = {}
        self._published = object()
        """It is replaced whenever PyTorch is given new state, so that a snapshot from before fails
        even if the user has cleared that state again."""
        self._written: list[torch.Tensor] | None = None
        self.counts: dict[Borrowed, Count] = {}
        """The step counts that PyTorch keeps where the update cannot reach them."""

    def may_copy_counts(self) -> bool:
        return any(p.device != CPU for p in self.params)

    def borrow_state(self) -> list[Fact]:
        """Looks at PyTorch's state again. It returns the facts that it then relies on."""
        self._publish()
        for group in self.param_groups:
            group.state_is_stale = True
            group.recorded.changed()
        self.revision()  # it may lay a tensor out anew, which must come before the snapshot
        state, self._written = self._theirs.state, None
        facts = [snapshot.attribute(self._theirs, "state"), snapshot.contents(state)]
        facts.append(snapshot.attribute(self, "_published"))
        for own in state.values():
            if isinstance(own, dict):
                facts += self._entries_of(own)
                facts += [snapshot.memory(t) for t in own.values() if isinstance(t, torch.Tensor)]
        return facts

    def _entries_of(self, own: dict[str, Any]) -> list[Fact]:
        return [snapshot.contents(own)]

    def finish(self) -> None:
        """Tells PyTorch of an update that was made. The parameters get new versions, so that a
        backward that has saved one raises. The moments keep theirs, as under `fused=True`."""
        if self.counts:
            for count in self.counts.values():
                count.after_update()
        if self._waiting:
            self._publish()
        if self._written is None:
            self._theirs._opt_called = True  # or a scheduler would warn that it was called first
            self._written = [p.tensor for p in self._planned if p.requires_grad]
        _increment_version(self._written)

    def trainable_changed(self) -> None:
        self._written = None

    def _publish(self) -> None:
        for p, (version, tensors) in [*self._waiting.items()]:
            if p.version.cell.value != version:
                own = self._theirs.state[p.tensor]
                own.update({name: t for name, t in tensors.items() if own.get(name) is None})
                del self._waiting[p]
                self._published = object()

    def updates(
        self, engine: Engine, storage: Engine, grads: Gradients, squares: Tensor | None
    ) -> list[Launch]:
        for p in self.params:
            if p in grads and p not in self._planned:
                self._set_state(p, self._borrowed_state(p))
                self._planned.add(p)
                self._written = None
        wait_for_pytorch(storage.memory.device)  # it may have made new state just now
        return super().updates(engine, storage, grads, squares)

    def _state_for(self, p: Any) -> dict[str, State]:
        return self._borrowed_state(p) if p in self._planned else {}

    def _borrowed_state(self, p: Borrowed) -> dict[str, State]:
        own, waiting = self._theirs.state.get(p.tensor, {}), self._waiting.get(p, (0, {}))[1]
        kept, new, states = self._states.get(p, {}), {}, {}
        names = self._names(p)
        if is_narrow(p.dtype):
            names.append(MASTER)
            if (group := self._theirs_group(p)).get("fused"):
                group["fused"] = False  # PyTorch's fused kernels would ignore the state's strides
        for name in names:
            if (t := own.get(name)) is None:
                t = new[name] = waiting[name] if name in waiting else self._initial(p, name)
            array = _count(p, t) if name == "step" else _moment(p, name, t)
            if t.device != p.device:
                states[name] = self._copied_count(p, array.item, array.fill)
                continue
            if name == "step":
                self.counts.pop(p, None)
            same = name in kept and _is_over(kept[name], array)
            states[name] = kept[name] if same else State.over(array, p.engine)
        self._waiting.pop(p, None)
        if new:
            self._waiting[p] = p.version.cell.value, new
        return states

    def _copied_count(
        self, p: Borrowed, get: Callable[[], Any], set_: Callable[[Any], Any]
    ) -> State:
        state = self.counts[p].state if p in self.counts else State((), INT64, p.engine)
        self.counts[p] = Count(p, state, get, set_)
        return state

    def _names(self, p: Borrowed) -> list[str]:
        """The keys of PyTorch's state for the parameter, in PyTorch's order."""
        return ["step", *self.init_state(p)]

    def _initial(self, p: Borrowed, name: str) -> torch.Tensor:
        with torch.inference_mode(False):
            if name == "step":
                group = self._theirs_group(p)
                device = p.device if group.get("capturable") or group.get("fused") else CPU
                return torch.zeros((), dtype=_get_scalar_dtype(group.get("fused")), device=device)
            if name == MASTER:
                return p.tensor.detach().clone()
            first = self._theirs.defaults["initial_accumulator_value"] if name == "sum" else 0
            return torch.full_like(p.tensor, first)

    def _theirs_group(self, p: Borrowed) -> dict[str, Any]:
        pairs = zip(self.param_groups, self._theirs.param_groups)
        return next(theirs for ours, theirs in pairs if ours is self._groups[p])


def _is_over(state: State, array: Any) -> bool:
    there = state.tensor.buffer.ptr == address_of(array) or not array.size
    return there and state.tensor.spec == (array.shape, array.dtype)


def _count(p: Borrowed, t: Any) -> Any:
    numeric = isinstance(t, torch.Tensor) and t.dtype != torch.bool and t.device in (CPU, p.device)
    if not numeric or t.numel() != 1 or dense_order(t) is None:
        raise GraphError(
            f'the optimizer\'s "step" of {p.name!r} is {t!r}: make it a float32 tensor on the CPU'
        )
    return array_of(t).reshape(())


def _moment(p: Borrowed, name: str, t: Any) -> Any:
    like = p.tensor
    if not isinstance(t, torch.Tensor) or _kind_of(t) != _kind_of(like):
        raise GraphError(
            f"the optimizer's {name!r} of {p.name!r} is "
            f"{_kind_of(t) if isinstance(t, torch.Tensor) else repr(t)}, but the parameter is "
            f"{_kind_of(like)}: make a new optimizer, or load its own state_dict() to convert it"
        )
    with torch.inference_mode(False):
        whole = whole_floats(t) if is_narrow(p.dtype) else None
        held, dtype = t if whole is None else whole, computed_in(like.dtype)
        # It may come from a plain step in bfloat16, or from a model with another layout.
        if held.dtype != dtype or not p.view_of(held).flags.c_contiguous:
            held = torch.empty_like(like, dtype=dtype).copy_(held.detach())
            t.data = upper_halves(held) if is_narrow(p.dtype) else held
    return p.view_of(held)


def _kind_of(t: torch.Tensor) -> str:
    sparse = "" if t.layout == torch.strided else "sparse "
    return f"{sparse}{t.dtype} of shape {tuple(t.shape)} on {t.device}"


class SGD(Mirror, optim.SGD):
    """PyTorch keeps no count, and knows the first update by a buffer that is missing."""

    def _names(self, p: Borrowed) -> list[str]:
        return [*self.init_state(p)]

    def _borrowed_state(self, p: Borrowed) -> dict[str, State]:
        states = super()._borrowed_state(p)
        count = self._states.get(p, {}).get("step") or State((), INT64)
        count.write(int("momentum_buffer" not in self._waiting.get(p, (0, {}))[1]))
        return states | {"step": count}


class Adam(Mirror, optim.Adam):
    pass


class AdamW(Adam):
    """In PyTorch it is Adam with an option set."""


class RMSprop(Mirror, optim.RMSprop):
    pass


class Adagrad(Mirror, optim.Adagrad):
    def _names(self, p: Borrowed) -> list[str]:
        return ["step", "sum"]  # `init_state` would fill an array for each parameter


class SparseAdam(Mirror, optim.SparseAdam):
    """PyTorch's count is an int."""

    def may_copy_counts(self) -> bool:
        return True

    def _names(self, p: Borrowed) -> list[str]:
        return [*self.init_state(p)]

    def _borrowed_state(self, p: Borrowed) -> dict[str, State]:
        get, set_ = partial(_int_count, self._theirs, p), partial(_set_int_count, self._theirs, p)
        return super()._borrowed_state(p) | {"step": self._copied_count(p, get, set_)}

    def _entries_of(self, own: dict[str, Any]) -> list[Fact]:
        return [snapshot.entry(own, name) for name in ("exp_avg", "exp_avg_sq", MASTER)]


def _int_count(optimizer: Any, p: Borrowed) -> int:
    step = optimizer.state.get(p.tensor, {}).get("step", 0)
    try:
        return int(step)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise GraphError(
            f'the optimizer\'s "step" of {p.name!r} is {step!r}: make it an int'
        ) from None


def _set_int_count(optimizer: Any, p: Borrowed, count: int) -> None:
    optimizer.state[p.tensor]["step"] = count


MIRRORS: dict[type, type[Mirror]] = {
    getattr(torch.optim, kind.__name__): kind
    for kind in (SGD, AdamW, Adam, RMSprop, Adagrad, SparseAdam)
}
