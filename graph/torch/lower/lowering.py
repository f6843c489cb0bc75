"""Turns a specialised program into values: by a rule, else by a decomposition, else in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from graph import ops
from graph.builder import Builder
from graph.core.expansion import Operand
from graph.core.scope import Scope, open_scope
from graph.core.value import Literal, Value, open_checkpoints
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec
from graph.torch.errors import Refused, Unsupported
from graph.torch.ir.folding import fold_constants
from graph.torch.ir.program import Builtin, Call, Place, Program, Var, map_vars
from graph.torch.ir.schemas import argument_types, defaults, lookup
from graph.torch.lower.checks import Checks
from graph.torch.lower.decomposition import decompose, definition_of
from graph.torch.lower.fallback import run_in_pytorch
from graph.torch.lower.operands import cast, constant_operand, known, leaf_operand, number_operand
from graph.torch.lower.rounding import rounds_twice, widened_call
from graph.torch.lower.table import RULES, Rule
from graph.torch.rewrites import rewrite
from graph.torch.rewrites.high_rank import merge_axes
from graph.torch.rewrites.writes import merge_writes
from graph.torch.tensors.arrays import tensor_of
from graph.torch.tensors.dtypes import NARROW_INTEGERS, held_as, wrapped

# These say where and how a result lies, which is the graph's to choose. The recorder has refused
# any other device or layout.
_PLACEMENT = {
    "device",
    "layout",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "cudnn_enable",
    "cudnn_enabled",
}


class Lowering:
    """Call `lower` once. `fallback` is "warn" or "error"; the warning is the caller's to give."""

    def __init__(self, fallback: str = "warn", for_autograd: bool = False) -> None:
        self.fallback, self.for_autograd = fallback, for_autograd
        self.fallbacks: list[tuple[Call, str]] = []
        """The calls that run in PyTorch, each with the reason."""
        self.fixed: dict[int, float] = {}
        """By position among the inputs, the floats whose present values are part of the graph."""
        self.checks = Checks()
        self.call: Call
        """The call whose rule is running."""
        self._floats: dict[Var, tuple[int, float]] = {}
        self._scopes: dict[str, Scope] = {}
        self._decomposing: list[Any] = []

    def lower(
        self, program: Program, leaves: Sequence[Value], floats: Sequence[float] = ()
    ) -> list[Value]:
        """The program's outputs. `leaves` has an input or a parameter for each of its inputs, and
        `floats` the present values of its last ones. `checks` explains the graph's errors."""
        first = len(leaves) - len(floats)
        self._floats = dict(zip(program.inputs[first:], enumerate(floats, first)))
        operands = [
            number_operand(leaf) if var.is_number else leaf_operand(leaf, spec_of(var))
            for var, leaf in zip(program.inputs, leaves, strict=True)
        ]
        program = merge_axes(merge_writes(fold_constants(program, self.compute)))
        return self.checks.attach(self.run(rewrite(program, self.compute), operands))

    def compute(self, call: Call) -> list[torch.Tensor] | None:
        """The results of a call on constants, from our own kernels, or None if they have none."""
        lowering = Lowering("error")
        lowering._decomposing = self._decomposing
        try:
            values = lowering.run(Program([], [replace(call, place=Place())], call.results), [])
            arrays = Builder().build(*lowering.checks.attach(values)).forward()
        except GraphError:
            return None
        return [*map(tensor_of, arrays if len(values) > 1 else [arrays])]

    def run(self, program: Program, operands: Sequence[Operand]) -> list[Operand]:
        """The outputs of a program, or of a part of one, for these inputs."""
        values = _Values(zip(program.inputs, operands, strict=True))
        read = {*program.outputs, *[it for call in program.calls for it in call.operands]}
        for call in program.calls:
            with self._at(call.place):
                results = self._lower(call, values, [it in read for it in call.results])
            values.update((var, it) for var, it in zip(call.results, results) if it is not None)
        return [values[var] for var in program.outputs]

    @contextmanager
    def _at(self, place: Place) -> Iterator[None]:
        scope = self._scopes.setdefault(place.path, Scope(place.path))
        tokens = open_scope.set(scope), open_checkpoints.set(place.checkpoints)
        try:
            yield
        finally:
            open_scope.reset(tokens[0])
            open_checkpoints.reset(tokens[1])

    def _lower(self, call: Call, values: _Values, read: list[bool]) -> list[Operand | None]:
        reason = "there is no rule for it"
        for attempt in (self._by_rule, self._by_decomposition):
            mark = len(self.checks)
            try:
                if (results := self._rounding_once(attempt, call, values, read)) is not None:
                    return results
            except Refused:
                raise
            except GraphError as error:
                self.checks.forget_since(mark)
                if attempt == self._by_rule or not lookup(RULES, call.op):
                    reason = str(error)
        if self._decomposing:
            raise Unsupported(f"it needs {call.op}: {reason}")
        if isinstance(call.op, Builtin):
            raise Refused(f"{call} cannot be compiled: {reason}")
        self.fall_back(call, reason)
        call = self._with_floats(call, ())
        return _conformed(call, run_in_pytorch(call, [values[it] for it in call.operands]), read)

    def _rounding_once(
        self, attempt: Callable[..., Any], call: Call, values: _Values, read: list[bool]
    ) -> list[Operand | None] | None:
        """The attempt's results. If they would be rounded to bfloat16 more than once, it is made
        again in float32."""
        start, mark = Literal(None).serial, len(self.checks)
        if (results := attempt(call, values)) is None:
            return None
        conformed = _conformed(call, results, read)
        if not rounds_twice(call, conformed, start):
            return conformed
        self.checks.forget_since(mark)
        wide, operands = widened_call(call, values.__getitem__)
        return _conformed(call, attempt(wide, _Values(operands)), read)

    def fall_back(self, call: Call, reason: str) -> None:
        """Notes that the call will run in PyTorch, or refuses that."""
        if self.fallback == "error":
            raise Refused(
                f'{call} is not supported: {reason}. Pass fallback="warn" to run it in PyTorch'
            )
        self.fallbacks.append((call, reason))

    def _by_rule(self, call: Call, values: _Values) -> Any:
        rule: Rule | None = lookup(RULES, call.op)
        if rule is None:
            return None
        _check_nothing_is_dropped(call, rule)
        types = {} if isinstance(call.op, Builtin) else argument_types(call.op)
        symbolic = [n for n in call.args if n in rule.scalars or "Tensor" in types.get(n, "Tensor")]
        args = map_vars(values.__getitem__, self._with_floats(call, symbolic).args)
        first = [args.pop(next(iter(args)))] if args else []
        args |= {
            "result": next(iter(call.results), None),
            "results": call.results,
            "lowering": self,
        }
        self.call = call
        named = {n: args[n.rstrip("_")] for n in rule.parameters[1:] if n.rstrip("_") in args}
        results = rule.function(*first, **named)
        return [*results] if isinstance(results, list | tuple) else [results]

    def _by_decomposition(self, call: Call, values: _Values) -> Any:
        if isinstance(call.op, Builtin) or call.op in self._decomposing:
            return None
        if (definition := definition_of(call.op)) is None:
            return None
        program, inputs = decompose(self._with_floats(call, ()), definition)
        self._decomposing.append(call.op)
        try:
            program = fold_constants(program.pruned(), self.compute)
            return self.run(program, [values[it] for it in inputs])
        finally:
            self._decomposing.pop()

    def _with_floats(self, call: Call, symbolic: Sequence[str]) -> Call:
        """The call with the present value of each float input, but in the `symbolic` arguments."""

        def fix(var: Var) -> Any:
            if var not in self._floats:
                return var
            position, number = self._floats[var]
            return self.fixed.setdefault(position, number)

        if not any(it in self._floats for it in call.operands):
            return call
        args = {n: it if n in symbolic else map_vars(fix, it) for n, it in call.args.items()}
        return replace(call, args=args)


class _Values(dict[Var, Operand]):
    def __missing__(self, var: Var) -> Operand:
        assert var.constant is not None, "a call reads a variable before it is made"
        token = open_checkpoints.set(())
        try:
            self[var] = constant_operand(var.constant)
        finally:
            open_checkpoints.reset(token)
        return self[var]


def spec_of(var: Var) -> Spec:
    return Spec(var.shape, held_as(var.dtype))


def _check_nothing_is_dropped(call: Call, rule: Rule) -> None:
    usual = {} if isinstance(call.op, Builtin) else defaults(call.op)
    honoured = {*[name.rstrip("_") for name in rule.parameters[1:]], *_PLACEMENT}
    if honoured & {"result", "results"}:
        honoured.add("dtype")
    for name, given in [*call.args.items()][1:]:
        # An optional argument that is None asks for nothing.
        if name not in honoured and given != usual.get(name):
            shown = "a tensor" if isinstance(given, Var) else repr(given)
            raise Unsupported(f"its rule does not take {name}={shown}")


def _conformed(call: Call, results: Sequence[Any], read: list[bool]) -> list[Operand | None]:
    """A rule's results with the dtypes and the gradients that PyTorch gives them."""
    if len(results) != len(call.results):
        raise Unsupported(f"its rule gives {len(results)} results, not {len(call.results)}")
    tracks = any(it.requires_grad for it in call.operands)
    conformed: list[Operand | None] = []
    for var, result, is_read in zip(call.results, results, read):
        if not is_read:
            conformed.append(None)
            continue
        if result is None:
            raise Unsupported(f"its rule does not give result {len(conformed)}")
        x = cast(result, var.dtype)
        if x.shape != var.shape:
            raise Unsupported(f"its rule gives the shape {x.shape}, not {var.shape}")
        only_views = getattr(call.op, "is_view", False) and call.operands[0].dtype == var.dtype
        if var.dtype in NARROW_INTEGERS and not only_views:
            x = known(wrapped(x, var.dtype))
        if tracks and not var.requires_grad and var.dtype.is_floating_point:
            x = known(ops.stop_gradient(x))
        conformed.append(x)
    return conformed
