"""Records the ATen calls that Python code makes, and runs them on fake tensors.

PyTorch splits an op such as `linear` or `lstm` into smaller ones at its autograd dispatch keys. The
recorder switches those keys off, so that each op reaches it whole, and then runs the op with them
on. The fake tensors therefore have the `requires_grad` of real ones, and raise the same errors.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from graph.torch.errors import Refused, ValueDependent
from graph.torch.ir import schemas
from graph.torch.ir.program import (
    SOURCE,
    Call,
    Place,
    Var,
    View,
    invoke,
    map_leaves,
    results_of,
    tensors_in,
)
from graph.torch.ir.schemas import aten, lookup
from graph.torch.tensors.dtypes import CPU, objection, on_two_devices
from graph.torch.trace.aliasing import Alias, Aliases
from graph.torch.trace.modes import WHILE_RECORDING, FunctionMode, OpMode
from graph.torch.trace.stand_ins import HIDDEN_WRITES, STAND_INS
from graph.torch.trace.symbols import Symbols, expression, is_expression
from graph.torch.trace.write_checks import WriteChecks, objection_to_write

_AUTOGRAD = (
    DispatchKeySet(DispatchKey.AutogradFunctionality)
    | DispatchKeySet(DispatchKey.AutogradOther)
    | DispatchKeySet(DispatchKey.AutogradNestedTensor)
    | DispatchKeySet(DispatchKey.ADInplaceOrView)
)
_DETACHING = (aten.detach.default, aten.view.dtype)
_READS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)


class Recorder(Aliases):
    """`locate` says where the program is now, and `describe` what the user calls a real tensor."""

    def __init__(
        self,
        locate: Callable[[], Place] = Place,
        describe: Callable[[torch.Tensor], str] = lambda _: "a tensor",
    ) -> None:
        super().__init__()
        self.symbols, self.locate, self._describe = Symbols(), locate, describe
        # It finds the shapes of an ATen op that has no rule for them by running the op on zeros.
        self.fake_mode = fake_tensor.FakeTensorMode(shape_env=self.symbols.env, static_shapes=True)
        self.device = CPU
        """The GPU, once it has met a tensor there."""
        self.captured: dict[Var, torch.Tensor] = {}
        """The real tensors that it has met, such as parameters."""
        self.numbers: dict[Any, Var] = {}
        """By expression, the Python floats that follow from the function's arguments."""
        self.items: dict[Any, tuple[Var, Place]] = {}
        """By symbol, the tensors whose `item()` the function has taken, and where."""
        self.inputs: dict[Var, Alias] = {}
        self.write_checks = WriteChecks()
        self.refusal: Refused | None = None
        """It is kept, since the user's code may catch and drop the error."""
        self.python_arguments: tuple[Any, ...] = ()
        """Those of the function of PyTorch's that Python is calling."""
        self._aliases: dict[int, tuple[torch.Tensor, Alias]] = {}
        self._fakes: dict[int, torch.Tensor] = {}
        self._keys: tuple[DispatchKeySet, ...] = ()

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            self._keys = (
                torch._C._dispatch_tls_local_include_set(),
                torch._C._dispatch_tls_local_exclude_set(),
            )
            for context in WHILE_RECORDING:
                stack.enter_context(context(self))
            stack.enter_context(torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD))
            stack.enter_context(OpMode(self))
            stack.enter_context(FunctionMode(self))
            yield
        if self.refusal is not None:
            raise self.refusal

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

    def objection(self, t: torch.Tensor) -> str | None:
        """Why the program cannot have this tensor. If it can, it runs on the tensor's GPU."""
        if (problem := objection(t)) or t.device in (CPU, self.device):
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
                if problem := self.objection(t):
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

    def record(self, op: Any, args: dict[str, Any]) -> Any:
        """Runs and records one call, whose arguments are by name."""
        self.place = self.locate()
        fakes = map_leaves(lambda it: self.fake(it) if isinstance(it, torch.Tensor) else it, args)
        operands = tensors_in(fakes)
        recorded = map_leaves(self.argument, fakes)
        written = schemas.written_arguments(op)
        targets = tensors_in([fakes[name] for name in written])
        shapes = [self.write_checks.note(t, self.place) for t in targets]
        try:
            with self.unrecorded():
                returned = invoke(lookup(STAND_INS, op) or op, op, fakes)
        except _READS_VALUES:
            raise self.refuse_reading(op) from None
        except fake_tensor.UnsupportedOperatorException:
            if op.namespace == "aten" and self.symbols.vary:
                raise  # it may yet be traced with plain sizes
            raise self.refuse(
                f"PyTorch cannot tell the shape of the result of {op} without running it: give "
                "the op a shape function with torch.library.register_fake"
            ) from None
        for t, shape in zip(targets, shapes):
            root = self.alias(t).root
            is_own = not (self.alias(t).views_from(root) or root in self.inputs.values())
            if problem := objection_to_write(op, t, shape, operands, is_own):
                raise self.refuse(problem)
        if hidden := lookup(HIDDEN_WRITES, op):
            written += hidden(fakes)
        results = results_of(returned, fakes, written)
        for t in results:
            if problem := self.objection(t):
                raise self.refuse(f"the result of {op} {problem}")
            self.symbols.keep_simple(t.shape)
        changed = len(tensors_in([fakes[name] for name in written]))
        if written or not all(any(t is it for it in operands) for t in results):
            if written and (functional := schemas.functional_form(op)):
                op, written = functional, ()
                recorded = {n: recorded[n] for n in schemas.argument_types(op) if n in recorded}
            call = Call(op, recorded, [*map(self.new_var, results)], self.place, written)
            call.on_cpu = frozenset(n for n in fakes if all(t.is_cpu for t in tensors_in(fakes[n])))
            self.calls.append(call)
            self._bind_results(call, fakes, results, len(results) - changed)
        given = dict(zip(map(id, operands), tensors_in(args)))
        return given.get(id(returned), returned)

    def _bind_results(
        self, call: Call, args: dict[str, Any], results: list[torch.Tensor], returned: int
    ) -> None:
        operands = tensors_in(args)
        for position, (t, var) in enumerate(zip(results, call.results)):
            # An op such as broadcast_tensors views each operand, and those may share memory.
            candidates = [*operands[position:][:1], *operands]
            source = next((it for it in candidates if torch._C._is_alias_of(it, t)), None)
            if position >= returned:
                self.write(self.alias(t), var, var.requires_grad)
            elif source is None:
                self.bind(t, Alias(var))
            elif id(t) not in self._aliases:
                view = View(call.op, map_leaves(partial(self._held, source), args), position)
                detached = call.op in _DETACHING or not torch.is_grad_enabled()
                self.bind(t, self.alias(source).viewed(var, view, detached))

    def _held(self, source: torch.Tensor, item: Any) -> Any:
        return SOURCE if item is source else self.argument(item)
