"""Runs a PyTorch function once on fake tensors, and keeps what it did as a program."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from graph.core.collector import collecting_rarely
from graph.torch.errors import Refused
from graph.torch.ir.program import Program, Var, leaves_of
from graph.torch.tensors.dtypes import autocast_problem, on_two_devices, tensor_problem
from graph.torch.trace import handlers  # noqa: F401  (they register themselves)
from graph.torch.trace.handlers.backward_hooks import retained_outputs
from graph.torch.trace.leaves import kinds_of, memory_orders, numbers_of, symbolic_len, traced_leaf
from graph.torch.trace.modules import Modules, Slot, users_line
from graph.torch.trace.nesting import Nesting, flatten
from graph.torch.trace.recording import Recorder
from graph.torch.trace.side_effects import generator_states, warn_of_side_effects
from graph.torch.trace.symbols import SYMBOLIC, expression, is_expression, release_shape_envs

# Tracing changes classes and flags of PyTorch's that every thread shares.
_one_at_a_time = threading.Lock()
_state = threading.local()


@collecting_rarely
def trace(
    fn: Callable[..., Any],
    nesting: Nesting,
    leaves: Sequence[Any],
    static: Collection[int] = (),
    modules: Modules | None = None,
) -> Trace:
    """`nesting` and `leaves` are the flattened `(args, kwargs)` of a call. A leaf is a tensor, a
    float, or an integer that is to be symbolic. `static` has the positions of the tensors whose
    sizes are not.

    Code that cannot work with symbolic numbers, such as NumPy's, is traced again with plain ones.
    That trace then holds only for these.
    """
    if getattr(_state, "tracing", False):
        raise Refused("a compiled step was called inside a function that is being traced")
    if problem := autocast_problem():
        raise Refused(problem)
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and (problem := tensor_problem(leaf)):
            raise Refused(f"tensor {position} of the arguments {problem}")
    with _one_at_a_time, _tracing():
        try:
            return Trace(fn, nesting, leaves, static, modules or Modules())
        except Refused:
            raise
        except Exception:
            pass  # if the function itself is at fault it raises again, with sizes that are plain
        return Trace(fn, nesting, leaves, range(len(leaves)), modules or Modules())


@contextmanager
def _tracing() -> Iterator[None]:
    """Libraries ask `torch.compiler.is_compiling()`, and then skip the code that reads values."""
    _state.tracing = True
    try:
        with torch.compiler._compile_session_context(), symbolic_len():
            yield
    finally:
        _state.tracing = False
        release_shape_envs()


class Trace:
    """The inputs of `program` are, in order: the tensors among the leaves, the `captured` tensors,
    those that `carried` gives, and the `floats`. Its outputs are the tensors that the function
    returns, those that it assigns to modules, those whose `item()` it returns, and the last value
    of each input in `written`.

    Most methods take the `numbers` of a call: its sizes, floats and symbolic integers.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        nesting: Nesting,
        leaves: Sequence[Any],
        static: Collection[int],
        modules: Modules,
    ) -> None:
        self.nesting, self._kinds = nesting, kinds_of(leaves)
        self.grad_enabled = torch.is_grad_enabled()
        recorder = Recorder(modules.locate, modules.describe)
        assigned: list[tuple[Slot, Any]] = []
        generators = generator_states()
        try:
            arguments, results, last = self._run(fn, leaves, static, recorder, modules, assigned)
        except BaseException as error:
            assigned = modules.changed()
            if isinstance(error, GuardOnDataDependentSymNode):
                recorder.refuse_reading("a number from .item()", users_line(error))
            if recorder.refusal is not None:
                raise recorder.refusal from None
            raise
        finally:
            for slot, before in assigned:
                slot.set(before)
        warn_of_side_effects(recorder, modules, generators)
        # Whether an op gives a view or a copy matters only if something is written in place.
        self._orders = memory_orders(leaves) if recorder.writes else None

        self.device = recorder.device
        """Where it runs: on the GPU if any of its tensors is there."""
        _check_device(recorder, modules)
        self.modules, self.paths = modules.used, modules.paths
        self.slots = [slot for slot, _ in assigned]
        """The attributes of modules to which each call assigns tensors."""
        held, self._held = flatten([before for _, before in assigned], torch.is_tensor)
        self._results = [None if isinstance(it, Var) else it for it in results]
        outputs = [it for it in results if isinstance(it, Var)]
        self._items = slice(len(outputs), len(outputs) + len(recorder.items))
        outputs += [var for var, _ in recorder.items.values()]
        changed = {var: value for var, value in last.items() if value is not var}
        program = Program([], recorder.calls, [*outputs, *changed.values()]).pruned()
        used = {*program.outputs, *changed, *[it for c in program.calls for it in c.operands]}

        read = {id(t): (var, t) for var, t in recorder.captured.items() if var in used}
        carried = {at: read.pop(id(t)) for at, t in enumerate(held) if id(t) in read}
        self._carried = {at: _kind(t) for at, (_, t) in carried.items()}
        self.captured = [t for _, t in read.values()]
        """The tensors that it reads and that are no arguments, such as parameters and buffers."""
        floats = {it: var for it, var in recorder.numbers.items() if var in used}
        inputs = [*arguments, *[var for var, _ in (*read.values(), *carried.values())]]
        self.written = [inputs.index(var) for var in changed]
        """The positions of the inputs that it writes in place."""
        self.program = Program([*inputs, *floats.values()], program.calls, program.outputs)
        self._retained = retained_outputs(self.program)

        symbols, items = recorder.symbols, [*_leaves(self.program)]
        self._expressions = [*dict.fromkeys(filter(is_expression, items))]
        self._evaluate = symbols.function(self._expressions)
        self.floats = symbols.function([*floats])
        """Gives the values of the last inputs of the program, from the call's numbers."""
        self._computed = symbols.function([it for it in self._results if it is not None])
        self.guard = symbols.guard()
        """Tells whether the trace holds for the call's numbers."""

    def _run(
        self,
        fn: Callable[..., Any],
        leaves: Sequence[Any],
        static: Collection[int],
        recorder: Recorder,
        modules: Modules,
        assigned: list[tuple[Slot, Any]],
    ) -> tuple[list[Var], list[Any], dict[Var, Var]]:
        """The arguments, the results, and each input's last value. It fills `assigned`."""
        fakes = [traced_leaf(recorder, it, at not in static) for at, it in enumerate(leaves)]
        arguments, (args, kwargs) = [*recorder.inputs], self.nesting.build(iter(fakes))
        with modules.watching(), recorder.recording():
            torch.set_grad_enabled(self.grad_enabled)
            found, self._returned = flatten(fn(*args, **kwargs), _is_result)
            recorder.place = modules.locate()
            self.returned = sum(map(torch.is_tensor, found))
            """How many of the outputs the function returns."""
            assigned += [it for it in modules.changed() if _is_traced(it[0].get())]
            kept, self._assigned = flatten([slot.get() for slot, _ in assigned], _is_result)
            results = [_result(recorder, it) for it in (*found, *kept)]
            tensors = filter(torch.is_tensor, (*found, *kept))
            self.on_cpu = [at for at, t in enumerate(tensors) if t.device != recorder.device]
            """The positions of the outputs that the function has on the CPU, if it uses a GPU."""
            returned = {s for it in results if is_expression(it) for s in it.free_symbols}
            for symbol in recorder.items.keys() - returned:
                raise recorder.refuse_reading("this .item()", recorder.items[symbol][1])
            last = {var: recorder.read(alias) for var, alias in recorder.inputs.items()}
        loss = next(filter(torch.is_tensor, found), None)
        self.stale_save = None if loss is None else recorder.write_checks.stale_save(loss)
        return arguments, results, last

    def accepts(self, nesting: Nesting, leaves: Sequence[Any]) -> bool:
        """Whether it holds for these arguments, if its modules and captured tensors are as they
        were. The caller sees to those."""
        fits = kinds_of(leaves) == self._kinds and nesting == self.nesting
        fits = fits and (self._orders is None or self._orders == memory_orders(leaves))
        return fits and self.guard(numbers_of(leaves)) and self.carried() is not None

    def carried(self) -> list[torch.Tensor] | None:
        """The tensors that it reads from its `slots`. None if those hold something else."""
        held, nesting = flatten([slot.get() for slot in self.slots], torch.is_tensor)
        if nesting != self._held:
            return None
        fits = all(_kind(held[at]) == kind for at, kind in self._carried.items())
        return [held[at] for at in self._carried] if fits else None

    def specialise(self, numbers: Sequence[float]) -> Program:
        """A copy of the program whose sizes are integers."""
        values = dict(zip(self._expressions, self._evaluate(numbers)))
        return self.program.copy(lambda it: values[it] if is_expression(it) else it)

    def finish(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> Any:
        """Takes the outputs, assigns to modules what the function does, and returns its result."""
        for position, retained in self._retained:
            retained.give_to(tensors[position])
        items = [t.item() for t in tensors[self._items]]
        given, computed = iter(tensors), iter(self._computed([*numbers, *items]))
        leaves = iter([next(given if it is None else computed) for it in self._results])
        returned = self._returned.build(leaves)
        for slot, item in zip(self.slots, self._assigned.build(leaves)):
            slot.set(item)
        return returned


def _check_device(recorder: Recorder, modules: Modules) -> None:
    """A step on a GPU copies the CPU's tensors there at each call. A parameter among them would
    not train, so it is refused."""
    if problem := autocast_problem(recorder.device):
        raise Refused(problem)
    for t in recorder.captured.values():
        if isinstance(t, torch.nn.Parameter) and t.device != recorder.device:
            raise Refused(f"{modules.describe(t)} {on_two_devices(t.device, recorder.device)}")


def _kind(t: torch.Tensor) -> tuple[Any, ...]:
    return t.shape, t.dtype, t.device


def _is_result(item: Any) -> bool:
    return isinstance(item, (torch.Tensor, *SYMBOLIC))


def _is_traced(item: Any) -> bool:
    return any(isinstance(it, (FakeTensor, *SYMBOLIC)) for it in flatten(item, _is_result)[0])


def _result(recorder: Recorder, item: Any) -> Any:
    return recorder.var(item) if torch.is_tensor(item) else expression(item)


def _leaves(program: Program) -> Iterator[Any]:
    """Every size and every argument in it."""
    for call in program.calls:
        for it in (*leaves_of(call.args), *call.results):
            yield from _leaves(it) if isinstance(it, Program) else getattr(it, "shape", (it,))
    for var in (*program.inputs, *program.outputs):
        yield from var.shape
