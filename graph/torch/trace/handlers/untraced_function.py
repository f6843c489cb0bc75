"""A `torch.autograd.Function` that cannot be traced, such as one that calls NumPy, runs in PyTorch.

Nothing says what it returns, so it is called once on made-up values, and that call is then undone.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from graph.engines.errors import GraphError
from graph.torch.ir import schemas
from graph.torch.ir.program import Builtin, tensors_in
from graph.torch.tensors.devices import forked_generators
from graph.torch.tensors.dtypes import tensor_problem
from graph.torch.tensors.history import leaves_behind
from graph.torch.trace.closures import Closure
from graph.torch.trace.modes import WHILE_RECORDING
from graph.torch.trace.recording import Recorder
from graph.torch.trace.sections import record_builtin

UNTRACED = Builtin("autograd.Function")
"""(held, function, name, reason): the tensors that `function(*held)` gives."""


def backward_name(function: Any) -> str:
    """It is empty if the class defines no backward."""
    default = torch.autograd.Function.backward
    return next((it for it in ("backward", "vjp") if getattr(function, it) is not default), "")


def write_result(recorder: Recorder, t: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """For an argument that a function has written in place, and returns."""
    with torch.set_grad_enabled(result.requires_grad):
        return t.copy_(result)


def record_untraced(
    recorder: Recorder, function: Any, args: Sequence[Any], kwargs: dict[str, Any], reason: str
) -> Any:
    given = [recorder.fake(it) if isinstance(it, torch.Tensor) else it for it in args]
    call = _Application(function, given, kwargs, torch.is_grad_enabled())
    traced = call.closure.find()
    recipes = [_recipe(recorder, it) for it in traced]
    try:
        with ThreadPoolExecutor(1) as pool:  # a new thread has none of the recorder's modes
            results = pool.submit(call.learn, recipes).result()
    except Exception as error:
        if repr(error) == reason:
            raise  # so it is the function's own, and tracing was not the cause
        raise recorder.refuse(
            f"{function.__name__} cannot be traced ({reason}), and a call on made-up values to "
            f"learn its shapes failed with {error!r}. Write it as a torch.library.custom_op, with "
            "register_fake and register_autograd"
        ) from error
    with recorder.unrecorded():
        likes = [torch.empty(shape, dtype=dtype, device=at) for shape, dtype, _, at in results]
    held = [*map(recorder.argument, traced)]
    call_args = {"held": held, "function": call, "name": function.__name__, "reason": reason}
    tensors = record_builtin(recorder, UNTRACED, call_args, likes, [it[2] for it in results])
    for position, at in call.written.items():
        tensors[at] = write_result(recorder, traced[position], tensors[at])
    outputs = [None if at is None else tensors[at] for at in call.outputs]
    return tuple(outputs) if call.returns_tuple else outputs[0]


@contextmanager
def _releasing_arguments(recorder: Recorder) -> Iterator[None]:
    yield
    for call in recorder.calls:
        if call.op is UNTRACED:
            call.args["function"].closure.release(shared=True)


WHILE_RECORDING.insert(0, _releasing_arguments)  # it ends last, since hooks may hold the same


def _recipe(recorder: Recorder, item: Any) -> Any:
    """What the first call needs to know of a traced thing. The trace then holds only for these
    sizes."""
    if isinstance(item, torch.SymFloat):
        return float(item.node.hint)
    if not isinstance(item, torch.Tensor):
        return bool(item) if isinstance(item, torch.SymBool) else int(item)
    real = recorder.captured.get(recorder.alias(item).var)
    return [*map(int, item.shape)], item.dtype, item.requires_grad, real, item.device


class _Application:
    """A call of `apply`, as a function of the traced things among its arguments."""

    def __init__(
        self, function: Any, args: list[Any], kwargs: dict[str, Any], tracks: bool
    ) -> None:
        self._function, self._args, self._kwargs = _with_checked_backward(function), args, kwargs
        self._tracks, self.closure = tracks, Closure([args, kwargs, function.forward])
        self._buffers: dict[int, torch.Tensor] = {}
        self._devices: dict[int, torch.device] = {}
        self.outputs: list[int | None] = []
        """For each thing that it returns, the position among the results."""
        self.written: dict[int, int] = {}
        """The same for each tensor that it writes in place, by its position among the held."""
        self.returns_tuple = False

    def learn(self, recipes: list[Any]) -> list[tuple[torch.Size, torch.dtype, bool, torch.device]]:
        self._devices = {at: it[-1] for at, it in enumerate(recipes) if isinstance(it, tuple)}
        with _undone({*self._devices.values()}), torch.set_grad_enabled(self._tracks):
            held = [_made_up(*it) if isinstance(it, tuple) else it for it in recipes]
            copies, returned = self._apply(held)
        self.returns_tuple = isinstance(returned, tuple)
        results: list[torch.Tensor] = []
        for it in returned if self.returns_tuple else (returned,):
            if it is not None and not isinstance(it, torch.Tensor):
                raise GraphError(f"it returns a {type(it).__name__}, and not only tensors")
            self.outputs.append(None if it is None else len(results))
            results += [] if it is None else [it]
        for position, t in enumerate(copies):
            if not isinstance(t, torch.Tensor):
                continue
            if t._version or not _same(t, held[position]):
                at = next((at for at, it in enumerate(results) if it is t), len(results))
                results[at : at + 1] = [t if at < len(results) else t.detach()]
                self.written[position] = at
            elif not t.requires_grad and (real := recipes[position][3]) is not None:
                self._buffers[position] = real  # backward may write to it
        for problem in filter(None, map(tensor_problem, results)):
            raise GraphError(f"its result {problem}")
        return [(t.shape, t.dtype, t.requires_grad, t.device) for t in results]

    def __call__(self, *held: Any) -> list[torch.Tensor]:
        copies, returned = self._apply(held)
        results = tensors_in(returned)
        for position, t in enumerate(copies):
            if position in self.written:
                results += [t] * (self.written[position] == len(results))
            elif position not in self._buffers and isinstance(t, torch.Tensor) and t._version:
                raise GraphError("it wrote to an argument, which it did not do when it was traced")
        return results

    def _apply(self, held: Sequence[Any]) -> tuple[list[Any], Any]:
        """It gets copies, which it may keep or write."""
        devices = self._devices
        copies = [it.to(devices[n], copy=True) if n in devices else it for n, it in enumerate(held)]
        copies = [self._buffers.get(position, it) for position, it in enumerate(copies)]
        with self.closure.holding(copies):
            return copies, self._function.apply(*self._args, **self._kwargs)


def _made_up(
    shape: list[int], dtype: torch.dtype, tracked: bool, real: Any, device: torch.device
) -> torch.Tensor:
    """Floats in (0, 1) and indices of 0 suit the most functions."""
    if real is None:
        real = torch.rand(shape) * 0.8 + 0.1 if dtype.is_floating_point else torch.zeros(shape)
    return real.detach().to(device, dtype).requires_grad_(tracked)


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(a.isclose(b, 0, 0, equal_nan=True).all())


@contextmanager
def _undone(devices: set[torch.device]) -> Iterator[None]:
    """Puts back the random generators, and the tensors that PyTorch's ops write."""
    states, journal = (random.getstate(), np.random.get_state()), _Journal()
    try:
        with forked_generators(devices), journal:
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for t, before in reversed(journal.entries):
            t.data.copy_(before)


class _Journal(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.entries: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._new: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named, written = schemas.by_name(op, args, kwargs or {}), schemas.written_arguments(op)
        for t in tensors_in([named.get(name) for name in written]):
            if t.untyped_storage().data_ptr() not in self._new:
                self.entries.append((t.detach(), t.clone()))
        returned = op(*args, **(kwargs or {}))
        if not (written or op.is_view):
            dense = [t for t in tensors_in(returned) if t.layout == torch.strided]
            self._new.update([t.untyped_storage().data_ptr() for t in dense])
        return returned


def _with_checked_backward(function: Any) -> Any:
    if not (name := backward_name(function)):
        return function

    def backward(*args: Any) -> Any:
        with _RefuseAccumulation():
            return getattr(function, name)(*args)

    return type(function)(function.__name__, (function,), {name: staticmethod(backward)})


class _RefuseAccumulation(TorchFunctionMode):
    """Refuses a backward that adds to a parameter's `.grad`, which the step would not see."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_backward = func in (torch.Tensor.backward, torch.autograd.backward)
        leaves = leaves_behind(tensors_in(args[0])) if is_backward else []
        if any(isinstance(it, torch.nn.Parameter) for it in leaves):
            raise GraphError(
                "its backward calls backward(), and a compiled step would lose what that adds to "
                "a parameter's .grad: pass the parameters to apply, and return their gradients "
                "from torch.autograd.grad"
            )
        return func(*args, **(kwargs or {}))
