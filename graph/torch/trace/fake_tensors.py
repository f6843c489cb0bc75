"""The fake tensors of a trace, and the variable of the program that each holds now."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._C import DispatchKeySet
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor

from graph.torch.errors import Refused, ValueDependent
from graph.torch.ir.program import (
    Place,
    Var,
)
from graph.torch.ir.schemas import aten
from graph.torch.tensors.dtypes import CPU, on_two_devices, tensor_problem
from graph.torch.trace.aliasing import Alias, Aliases
from graph.torch.trace.symbols import Symbols, expression, is_expression


class FakeTensors(Aliases):
    """`locate` says where the program is now, and `describe` what the user calls a real tensor."""

    def __init__(
        self, locate: Callable[[], Place], describe: Callable[[torch.Tensor], str]
    ) -> None:
        super().__init__()
        self.symbols, self.locate, self._describe = Symbols(), locate, describe
        # It finds the shapes of an ATen op that has no rule for them by running the op on zeros.
        self.fake_mode = fake_tensor.FakeTensorMode(shape_env=self.symbols.env, static_shapes=True)
        self.device = CPU
        """Where the program runs: on the CPU, until it meets a tensor on a GPU."""
        self.captured: dict[Var, torch.Tensor] = {}
        """The real tensors that it has met, such as parameters."""
        self.numbers: dict[Any, Var] = {}
        """By expression, the Python floats that follow from the function's arguments."""
        self.items: dict[Any, tuple[Var, Place]] = {}
        """By symbol, the tensors whose `item()` the function has taken, and where."""
        self.inputs: dict[Var, Alias] = {}
        self.refusal: Refused | None = None
        """The first error. It is raised again at the end, since the user's code may catch it."""
        self._aliases: dict[int, tuple[torch.Tensor, Alias]] = {}
        self._fakes: dict[int, torch.Tensor] = {}
        self._keys: tuple[DispatchKeySet, ...] = ()
        """The dispatch keys that were included and excluded before recording began."""

    def refuse(
        self, message: str, kind: type[Refused] = Refused, place: Place | None = None
    ) -> Refused:
        place = place or self.locate()
        self.refusal = self.refusal or kind(f"at {place}: {message}" if place.line else message)
        return self.refusal

    def refuse_reading(self, what: Any, place: Place | None = None) -> Refused:
        return self.refuse(
            f"{what} makes Python code, or a shape, depend on what a tensor holds, and a compiled "
            "step runs the same calls every time. Use torch.where or a mask, or return the tensor "
            'and look at it outside the step, or use torch.compile(model, backend="pinarena"), '
            "which leaves such lines to Python",
            ValueDependent,
            place,
        )

    def tensor_problem(self, t: torch.Tensor) -> str | None:
        """Why the program cannot have this tensor. If it can, it runs on the tensor's GPU."""
        if (problem := tensor_problem(t)) or t.device in (CPU, self.device):
            return problem
        if self.device != CPU:
            return on_two_devices(t.device, self.device)
        self.device = t.device
        return None

    def input(
        self,
        shape: Any,
        dtype: torch.dtype,
        requires_grad: bool,
        strides: Any = None,
        is_leaf: bool = True,
        device: torch.device = CPU,
    ) -> Any:
        """A fake tensor that is an input of the program. Autograd lets nobody write to a leaf."""
        with self.unrecorded(), torch.enable_grad():
            options: Any = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
            if strides is None:
                t = torch.empty(shape, **options)
            else:
                t = torch.empty_strided(shape, strides, **options)
            t = t if is_leaf else t.clone()
            var = self.new_var(t)
        self.inputs[var] = self.bind(t, Alias(var))
        return t

    def fake(self, t: torch.Tensor) -> torch.Tensor:
        """The tensor that stands for a real one, which is captured. A fake one stays as it is."""
        if id(t) in self._aliases:
            return t
        if isinstance(t, fake_tensor.FakeTensor):
            raise self.refuse(
                "this tensor has no values, since it was kept from an earlier trace: return what "
                "you want to keep from the function, or store it in an attribute of a module"
            )
        with torch._C.DisableTorchFunction():
            if id(t) not in self._fakes:
                if problem := self.tensor_problem(t):
                    raise self.refuse(f"{self._describe(t)} {problem}")
                fake = self.input(t.shape, t.dtype, False, t.stride(), device=t.device)
                self._fakes[id(t)] = fake
                self.captured[self.alias(fake).var] = t
            fake = self._fakes[id(t)]
            if fake.is_leaf:  # the function may freeze a parameter for a while
                fake.requires_grad_(t.requires_grad)
        return fake

    def alias(self, t: torch.Tensor) -> Alias:
        return self._aliases[id(self.fake(t))][1]

    def root_of(self, t: torch.Tensor) -> torch.Tensor:
        """The tensor whose memory this one views."""
        return self.tensor_of(self.alias(t).root)

    def tensor_of(self, alias: Alias) -> torch.Tensor:
        return next(t for t, it in self._aliases.values() if it is alias)

    def release(self) -> list[tuple[weakref.ref[torch.Tensor], Var]]:
        """Lets go of the fake tensors, and gives a weak reference to each."""
        fakes = [(weakref.ref(t), alias.var) for t, alias in self._aliases.values()]
        self._aliases.clear()
        self._fakes.clear()
        return fakes

    def bind(self, t: torch.Tensor, alias: Alias) -> Alias:
        self._aliases[id(t)] = t, alias
        return alias

    def var(self, t: torch.Tensor) -> Var:
        """What the tensor holds now."""
        t = self.fake(t)
        alias = self.alias(t)
        var = self.read(alias)
        if t.requires_grad and not var.requires_grad:  # requires_grad_() has made it a leaf
            if var in self.inputs:
                var.requires_grad = True
            elif leaf := next((it for it, held in self.inputs.items() if held is alias), None):
                leaf.requires_grad = True  # it was written while it was frozen
                alias.var = self.unseen_by_autograd(leaf, var)
            elif type(t.grad_fn).__name__ == "CppFunction":
                raise self.refuse(
                    f"this uses a result of {t.grad_fn.name()}, whose backward is C++ that a trace "
                    "cannot see: register it as an op with torch.library, or wrap it in a "
                    "torch.autograd.Function"
                )
            else:
                alias.var = self.emit(aten.detach.default, {"self": var}, var, True)
                alias.detached = True
        elif var.requires_grad and not t.requires_grad:
            return self.emit(aten.detach.default, {"self": var}, var, False)
        return alias.var

    def new_var(self, t: torch.Tensor) -> Var:
        tracked = t.requires_grad and torch.is_grad_enabled()
        return Var(tuple(map(expression, t.shape)), t.dtype, tracked)

    def argument(self, item: Any) -> Any:
        """An argument of a PyTorch op as a `Call` holds it."""
        if isinstance(item, torch.Tensor):
            return self.var(item)
        is_float, item = isinstance(item, torch.SymFloat), expression(item)
        if is_expression(item) and not item.free_symbols.isdisjoint(self.items):
            raise self.refuse_reading("a number from .item()")
        if is_float and is_expression(item) and item.free_symbols & self.symbols.floats:
            return self.numbers.setdefault(item, Var((), torch.float64, is_number=True))
        return item

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Inside it, ops on fake tensors run under autograd, and are not recorded."""
        with (
            torch._C._ForceDispatchKeyGuard(*self._keys) if self._keys else ExitStack(),
            torch._C.DisableTorchFunction(),
            torch.utils._python_dispatch._disable_current_modes(),
            enable_python_dispatcher(),
            self.fake_mode,
        ):
            yield
