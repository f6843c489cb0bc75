"""What the recorder answers when Python asks what a tensor holds.

In general it cannot know, and refuses. It does answer where the value follows from constants and
shapes, and where PyTorch's own code only checks an argument or looks for a shortcut.
"""

from __future__ import annotations

import sys
from functools import partial
from math import inf
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from graph.torch.ir.folding import fold_constants
from graph.torch.ir.program import CHECK, Call, Program, Var, invoke, map_leaves
from graph.torch.ir.schemas import aten
from graph.torch.trace.modes import FUNCTION_HANDLERS, OP_HANDLERS, handles
from graph.torch.trace.recording import Recorder
from graph.torch.trace.symbols import is_expression


def value_of(recorder: Recorder, t: torch.Tensor, asked_by: Any) -> torch.Tensor:
    if (value := known_value(recorder, t)) is None:
        raise recorder.refuse_reading(asked_by)
    return value


def known_value(recorder: Recorder, t: torch.Tensor) -> torch.Tensor | None:
    """A real tensor. The trace then holds only for the sizes that went into it."""
    recorder.place = recorder.locate()
    calls = [it for it in recorder.calls if not it.has_effect]
    program = Program([], calls, [recorder.var(t)]).pruned()
    unknown = any(it.call is None and it.constant is None for it in _variables(program))
    if not unknown:
        env = recorder.symbols.env
        program = program.copy(
            lambda it: _number(env.evaluate_expr(it)) if is_expression(it) else it
        )
        with _disable_current_modes():
            program = fold_constants(program, None, inf)
    return program.outputs[0].constant


def _variables(program: Program) -> list[Var]:
    return [*program.outputs, *[it for call in program.calls for it in call.operands]]


def _number(value: Any) -> Any:
    return bool(value) if value.is_Boolean else int(value) if value.is_Integer else float(value)


@handles(OP_HANDLERS, aten.item, aten._local_scalar_dense, aten.equal, aten.allclose)
def _read(recorder: Recorder, op: Any, args: dict[str, Any]) -> Any:
    def real(it: Any) -> Any:
        return value_of(recorder, it, op) if isinstance(it, torch.Tensor) else it

    return invoke(op, op, map_leaves(real, args))


@handles(FUNCTION_HANDLERS, torch.Tensor.item)
def _item(recorder: Recorder, t: torch.Tensor) -> Any:
    """The function may compute with the number in Python, and return it."""
    if t.numel() != 1 or t.dtype == torch.bool or known_value(recorder, t) is not None:
        return t.item()
    number = recorder.symbols.add_unknown(t.is_floating_point())
    recorder.items[number.node.expr] = recorder.var(t), recorder.locate()
    return number


@handles(OP_HANDLERS, aten.is_nonzero)
def _truth(recorder: Recorder, op: Any, args: dict[str, Any]) -> bool:
    var = recorder.var(args["self"])
    if var.call and var.call.op in _ALL and _asked_by("torch.distributions"):
        _check(recorder, var.call.args["self"], ValueError, _INVALID_ARGUMENT)
        return True
    if var.call and var.call.op is aten.any.default and _asked_by("torch.nn.functional"):
        none = recorder.emit(aten.logical_not.default, {"self": var}, var, False)
        _check(recorder, none, ValueError, "gaussian_nll_loss found a negative var")
        return False
    if _asked_by("torch.nn.modules.transformer"):
        return False  # it asks whether a mask is causal. If not, it applies the mask as it is.
    if _is_never_drawn(var):
        return False
    return bool(value_of(recorder, args["self"], "this test"))


_ALL = (aten._is_all_true.default, aten.all.default)
_INVALID_ARGUMENT = (
    "a distribution found invalid values, such as NaN, in a parameter, or a sample outside its "
    "support"
)


def _asked_by(module: str) -> bool:
    frame: Any = sys._getframe()
    while frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    while frame.f_globals["__name__"].startswith(_PLUMBING):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith(module)


_PLUMBING = ("graph.torch.", "torch._compile", "torch._dynamo.", "torch.overrides")


def _is_never_drawn(var: Var) -> bool:
    """Whether it is `torch.rand(()) < 0`, as layer drop asks when it is switched off."""
    if var.call is None or var.call.op is not aten.lt.Scalar:
        return False
    source, bound = var.call.args["self"].call, var.call.args["other"]
    drawn = source is not None and source.op is aten.rand.default
    return drawn and isinstance(bound, int | float) and bound <= 0


def _check(recorder: Recorder, condition: Var, kind: type[Exception], message: str) -> None:
    place = recorder.locate()
    error = partial(kind, f"at {place}: {message}")
    recorder.calls.append(Call(CHECK, {"x": condition, "error": error}, [], place))


@handles(OP_HANDLERS, aten._assert_async)
def _assert(recorder: Recorder, op: Any, args: dict[str, Any]) -> None:
    message = args.get("assert_msg", "an assertion failed")
    _check(recorder, recorder.var(args["self"]), RuntimeError, message)


def _reader(method: Any) -> Any:
    def handler(recorder: Recorder, t: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        real = value_of(recorder, t, f"Tensor.{method.__name__}")
        with _disable_current_modes():
            return method(real.clone(), *args, **kwargs)

    return handler


# These read a tensor's memory without an op.
FUNCTION_HANDLERS.update(
    {
        method: _reader(method)
        for method in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
    }
)


@handles(FUNCTION_HANDLERS, torch.Tensor.__repr__, torch.Tensor.__format__)
def _text(recorder: Recorder, t: torch.Tensor, *args: Any, **kwargs: Any) -> str:
    return f"<a traced tensor of shape {tuple(t.shape)} and {t.dtype}>"
