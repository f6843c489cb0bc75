"""A `torch.autograd.Function` of the user's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from graph.core.autodiff import BuildsGradients, GradientFor
from graph.core.context import Context
from graph.core.expansion import Operand, evaluate, full
from graph.core.leaves import apply, outputs_of
from graph.core.schedule import reachable
from graph.core.value import Literal, Value
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor
from graph.loops.body import copies
from graph.torch.errors import Refused, Unsupported
from graph.torch.ir.folding import fold_constants
from graph.torch.ir.program import Builtin, Program, Var, map_vars
from graph.torch.lower.lowering import Lowering
from graph.torch.lower.pytorch_node import InPyTorch, with_numbers
from graph.torch.lower.table import rule
from graph.torch.trace.handlers.autograd_function import FUNCTION, IN_BACKWARD
from graph.torch.trace.handlers.untraced_function import UNTRACED


class _Outputs(BuildsGradients):
    """Its first operands, as they are. The next ones are the inputs that their gradients go to."""

    narrow = True

    def __init__(self, name: str, outputs: int, inputs: int) -> None:
        self.name, self.outputs = name, outputs
        self._inputs = range(outputs, outputs + inputs)

    def has_gradient(self, position: int) -> bool:
        return position in self._inputs

    def infer(self, *operands: Tensor) -> list[Spec]:
        return [it.spec for it in operands[: self.outputs]]

    def forward(self, ctx: Context, *operands: Tensor) -> Any:
        return operands[0] if self.outputs == 1 else operands[: self.outputs]


class _NoDerivative(_Outputs):
    def __init__(self, name: str, outputs: int, inputs: int, reason: str) -> None:
        super().__init__(name, outputs, inputs)
        self._reason = reason

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        raise GraphError(self._reason)

    gradients = backward


class _Function(_Outputs):
    """Its backward computes `results`, the inputs' gradients and then any checks, from `given`,
    which stand for the outputs' gradients and then the outputs. All else that they read, of what
    was made before `start`, is `saved`, and its last operands."""

    numbers = True

    def __init__(
        self, name: str, given: list[Operand], results: list[Value], inputs: int, start: int
    ) -> None:
        super().__init__(name, len(given) // 2, inputs)
        self._given, self._results, self.nests = given, results, True
        self._nodes = [it for it in reachable(results) if it.op and it.serial > start]
        read = {id(it): it for it in (*results, *[x for it in self._nodes for x in it.inputs])}
        self._kept = [at for at, it in enumerate(given[self.outputs :]) if id(it) in read]
        inside = set(map(id, (*given, *self._nodes)))
        self.saved = [x for at, x in read.items() if not (at in inside or isinstance(x, Literal))]
        drawn = {it.op.random_source for it in self._nodes if it.op and it.op.random}
        if len(drawn) > 1:  # they would share the node's stream
            raise Unsupported("its backward draws random numbers twice: draw them in one call")
        self.random = self.draws = bool(drawn)

    def forward(self, ctx: Context, *operands: Tensor) -> Any:
        if any(ctx.needs[at] for at in self._inputs):
            ctx.save(*[operands[at] for at in self._kept], *operands[self._inputs.stop :])
        return super().forward(ctx, *operands)

    def backward(self, ctx: Context, grad: Any) -> list[Tensor | None]:
        if not (wanted := [at for at in self._inputs if ctx.needs[at]]):
            return []
        grads = zip([grad] if self.outputs == 1 else grad, ctx.specs)
        seeds = [full(*spec, 0) if it is None else Operand(it) for it, spec in grads]
        saved = [Operand(it) if isinstance(it, Tensor) else Literal(it) for it in ctx.saved]
        found = dict(zip(wanted, evaluate(ctx, self._gradients(seeds, saved, wanted))))
        return [*map(found.get, range(self._inputs.stop))]

    def gradients(
        self, node: Value, upstream: list[Value | None], wanted: list[int]
    ) -> list[Value | None]:
        outputs = outputs_of(node)
        seeds = [
            apply(GradientFor("a gradient"), it, output, optional=(0,))
            for it, output in zip(upstream, outputs)
        ]
        saved = [*[outputs[at] for at in self._kept], *node.inputs[self._inputs.stop :]]
        results = self._gradients(seeds, saved, wanted)[: len(wanted)]
        if self.nests:
            return [*results]
        sources = [*seeds, *[node.inputs[at] for at in self._inputs]]
        reason = "its backward is once_differentiable, writes to what was saved, or needs no_grad"
        op = _NoDerivative(f"{self.name}_grad", len(results), len(sources), reason)
        return [*outputs_of(apply(op, *results, *sources))]

    def _gradients(
        self, seeds: Sequence[Value], saved: Sequence[Value], wanted: list[int]
    ) -> list[Value]:
        kept = [self._given[self.outputs + at] for at in self._kept]
        stand_ins = *self._given[: self.outputs], *kept, *self.saved
        results = [self._results[at - self.outputs] for at in wanted]
        results += self._results[len(self._inputs) :]
        return copies(results, self._nodes, dict(zip(map(id, stand_ins), (*seeds, *saved))))


@rule(FUNCTION)
def function(
    outputs: list[Operand],
    inputs: list[Operand],
    saved: list[Operand],
    backward: Program | None,
    name: str,
    nests: bool,
    lowering: Lowering,
) -> Sequence[Value]:
    if backward is None:
        missing = _NoDerivative(name, len(outputs), len(inputs), "it defines no backward")
        return outputs_of(apply(missing, *outputs, *inputs))
    backward = _with_numbers_and_constants(backward, lowering.call.args["saved"])
    start, checks = Literal(None).serial, len(lowering.checks)
    given = [Operand(it.spec) for it in (*outputs, *outputs)]
    results = lowering.run(fold_constants(backward, lowering.compute), [*given, *saved])
    op = _Function(name, given, results + lowering.checks.forget_since(checks), len(inputs), start)
    op.nests = nests
    return outputs_of(apply(op, *outputs, *inputs, *op.saved))


def _with_numbers_and_constants(program: Program, outer: list[Var]) -> Program:
    """The lowering knows these by the variables of the program around this one."""
    inner = program.inputs[len(program.inputs) - len(outer) :]
    same = {a: b for a, b in zip(inner, outer) if b.is_number or b.constant is not None}
    rename = partial(map_vars, lambda it: same.get(it, it))
    calls = [replace(it, args=rename(it.args)) for it in program.calls]
    return Program(rename(program.inputs), calls, rename(program.outputs))


@rule(IN_BACKWARD)
def in_backward(name: str) -> None:
    raise Refused(
        f"the backward of {name} keeps a tensor for later, but it runs in Python only while it is "
        "traced: use Tensor.register_hook, whose hook is called at every step"
    )


@rule(UNTRACED)
def untraced(
    held: list[Any], function: Any, name: str, reason: str, lowering: Lowering
) -> Sequence[Value]:
    call = lowering.call
    lowering.fall_back(replace(call, op=Builtin(name)), f"it cannot be traced ({reason})")
    run = with_numbers(function, call.args["held"])
    op = InPyTorch(name, run, call.operands, call.results, random=True)
    return outputs_of(apply(op, *[it for it in held if isinstance(it, Value)]))
