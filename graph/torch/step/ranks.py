"""Data parallelism for `compile_step`: keeps PyTorch's tensors alike on all ranks."""

from __future__ import annotations

import io
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from graph.distributed.barrier import digest
from graph.distributed.ranks import Ranks
from graph.engines.errors import warn_user
from graph.torch.step.guards import Guarded
from graph.torch.step.optimizers.binding import parameters_of
from graph.torch.step.parameters import dense_order
from graph.torch.trace.modules import Slot
from graph.torch.trace.tracing import Trace


class _Shared:
    """The bytes of whichever tensor is in a slot now."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot

    def layout(self) -> object:
        t = self.slot.get()
        return (tuple(t.shape), t.dtype) if _is_plain(t) else None

    def read(self) -> np.ndarray:
        t = self.slot.get().detach().resolve_conj().resolve_neg()
        t = t.to("cpu", memory_format=torch.contiguous_format, copy=True)
        return t.view(-1).view(torch.uint8).numpy()

    def write(self, array: np.ndarray) -> None:
        if not np.array_equal(array, self.read()):  # an expanded constant cannot be written
            t = self.slot.get().detach()
            t.copy_(torch.from_numpy(array.copy()).view(t.dtype).view(t.shape))


def _is_plain(t: Any) -> bool:
    dense = isinstance(t, torch.Tensor) and t.layout == torch.strided and (t.is_cpu or t.is_cuda)
    return dense and not nn.parameter.is_lazy(t) and t.numel() > 0


class TorchRanks(Ranks):
    """What the ranks share is the optimizers' parameters and state, and the parameters and buffers
    of the modules that the first call uses."""

    def __init__(self, comm: Any, optimizers: list[Any]) -> None:
        super().__init__(comm)
        self._optimizers = optimizers
        self._parameters: list[torch.Tensor] = []
        self._modules: dict[nn.Module, str] = {}
        self._slots: list[Slot] = []
        self._writes = weakref.WeakKeyDictionary[Trace, list[int]]()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        with self.one_call():
            return function(*args)

    def begin(self, guarded: Guarded) -> bool:
        """Comes before each run of a trace. It returns True if it has just given every rank the
        state of rank 0, as it does at first and when an optimizer has gained parameters."""
        trace, parameters = guarded.trace, [*dict.fromkeys(parameters_of(self._optimizers))]
        if starts := [*map(id, parameters)] != [*map(id, self._parameters)]:
            self._start(trace, parameters)
        if trace not in self._writes:
            self._warn_of_new_modules(trace)
            self._writes[trace] = self._positions_written(guarded)
        self.written.update(self._writes[trace])
        return starts

    def mean(self, t: torch.Tensor) -> torch.Tensor:
        return torch.stack(self._comm.all_gather(t.detach().to("cpu", copy=True))).mean(0).to(t)

    def _start(self, trace: Trace, parameters: list[torch.Tensor]) -> None:
        modules = {it: trace.paths[id(it)] for it in trace.modules}
        modules = self._modules | {it: modules[it] for it in modules if it not in self._modules}
        positions = {id(t): at for at, t in enumerate(parameters)}
        slots, names = [Slot({"": t}, "") for t in parameters], []
        for module, path in modules.items():
            # Paths alone do not tell two models of one class apart.
            own = [positions.get(id(t)) for t in module._parameters.values()]
            for slot in _slots_of(module):
                if id(slot.get()) not in positions:
                    slots.append(slot)
                    names.append((path, slot.name, own))
        # Gradients are summed as they lie in memory.
        digests = {
            "the names of their parameters and buffers": digest(names),
            "the optimizer's parameters": digest([trace.paths.get(id(t)) for t in parameters]),
            "the memory formats of their parameters": digest([*map(dense_order, parameters)]),
        }
        used = [positions[id(t)] for t in trace.captured if id(t) in positions]
        self.start([*map(_Shared, slots)], (), {}, digests, used)
        for optimizer in self._optimizers:
            self._broadcast_state(optimizer)
        self._parameters, self._modules, self._slots = parameters, modules, slots
        self._writes.clear()

    def _broadcast_state(self, optimizer: Any) -> None:
        """Rank 0 may have state where the others have none yet."""
        parameters, state = parameters_of([optimizer]), optimizer.state
        present = self._comm.broadcast_item([bool(state.get(t)) for t in parameters])
        for t, has_state in zip(parameters, present):
            saved = None if self.rank or not has_state else _saved(state[t])
            saved = self._comm.broadcast_item(saved) if has_state else None
            if self.rank and saved:
                state[t] = _loaded(saved, t.device)
            elif self.rank:
                state.pop(t, None)

    def _positions_written(self, guarded: Guarded) -> list[int]:
        tensors = set(map(id, guarded.written))
        assigned = {(id(slot.holder), slot.name) for slot in guarded.trace.slots}
        return [
            at
            for at, slot in enumerate(self._slots)
            if id(slot.get()) in tensors or (id(slot.holder), slot.name) in assigned
        ]

    def _warn_of_new_modules(self, trace: Trace) -> None:
        shared = {id(slot.get()) for slot in self._slots}
        found = [slot.get() for it in trace.modules for slot in _slots_of(it)]
        if new := [trace.paths[id(t)] for t in found if id(t) not in shared]:
            warn_user(
                f"the first call did not use {new[0]!r}, so each rank keeps its own values of it: "
                "make its module a part of the model that the first call uses",
                RuntimeWarning,
            )

    def _versions(self) -> int:
        return sum([t._version for t in self._parameters])

    def _values(self) -> Iterator[np.ndarray]:
        states = [it.state.get(t, {}) for it in self._optimizers for t in parameters_of([it])]
        moments = [own[name] for own in states for name in sorted(own, key=str)]
        for t in filter(_is_plain, [*(t for t in self._parameters if t.requires_grad), *moments]):
            yield _Shared(Slot({"": t}, "")).read()

    def _digests(self) -> dict[str, int]:
        """What all ranks must agree on. The options are read from PyTorch's optimizers, since ours
        does not have those of one that runs its own `step`."""
        groups = [
            (type(it).__name__, group) for it in self._optimizers for group in it.param_groups
        ]
        options = [(kind, len(group["params"]), _options_in(group)) for kind, group in groups]
        return {
            "the modules that are in evaluation": hash((*[it.training for it in self._modules],)),
            "requires_grad": hash((*[t.requires_grad for t in self._parameters],)),
            "the optimizer or its options": digest((self._optimizer.fingerprint(), options)),
        }


def _saved(item: Any) -> bytes:
    torch.save(item, file := io.BytesIO())
    return file.getvalue()


def _loaded(saved: bytes, device: torch.device) -> Any:
    """What was on the GPU of rank 0 goes to this rank's."""

    def move(storage: torch.UntypedStorage, location: str) -> Any:
        held = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        return storage if location == "cpu" else held.to(device).untyped_storage()

    return torch.load(io.BytesIO(saved), map_location=move, weights_only=False)


def _slots_of(module: nn.Module) -> list[Slot]:
    holders: Sequence[Any] = module._parameters, module._buffers
    return [Slot(it, name) for it in holders for name, t in it.items() if _is_plain(t)]


def _options_in(group: dict[str, Any]) -> list[Any]:
    options = [it if type(it) is tuple else (it,) for it in map(group.get, sorted(group, key=str))]
    items = [it for option in options for it in option]
    items = [it.item() if torch.is_tensor(it) and it.numel() == 1 else it for it in items]
    return [
        it if isinstance(it, str) else float(it)
        for it in items
        if isinstance(it, int | float | str)
    ]
