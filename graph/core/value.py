"""Symbolic values: what a graph is written in. A value belongs to no builder."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

from graph.core.old_pickles import made_again
from graph.core.op import Op
from graph.core.registry import REGISTRY
from graph.core.scope import open_scope
from graph.engines.errors import GraphError
from graph.engines.native.functions import evaluate_number
from graph.engines.tensor import Tensor

open_checkpoints: ContextVar[tuple[object, ...]] = ContextVar("open_checkpoints", default=())
_serials = itertools.count()


def _users_line() -> str:
    """The innermost one that is not this library's. A PyTorch model's ops name their own."""
    frame: Any = sys._getframe(2)
    while frame and (module := frame.f_globals.get("__name__", "")).startswith("graph."):
        frame = None if module.startswith("graph.torch.") else frame.f_back
    return sys.intern(f"{frame.f_code.co_filename}:{frame.f_lineno}") if frame else ""


def _operator(name: str, reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, *others: Any, **options: Any) -> Value:
        operands = (*others, self) if reflected else (self, *others)
        return REGISTRY[name].function(*operands, **options)

    return method


def _equality(name: str) -> Callable[..., Any]:
    def method(self: Value, other: Any) -> Any:
        # `value in items` must be able to skip items that are None or text.
        unlike = isinstance(other, str | None)
        return NotImplemented if unlike else REGISTRY[name].function(self, other)

    return method


class Value:
    """The result of `op` on `inputs`; leaves have no op. Set `name` before building to have errors
    and reports use it.

    An index may hold slices, integer arrays or values, and constant bool masks. An array among the
    operands is copied into a constant. A value with hundreds of nodes behind it is too deep for
    `copy` and `pickle`, except as a part of a graph.
    """

    # This makes NumPy leave `array + value` to the reflected operators below.
    __array_ufunc__ = None

    def __init__(self, op: Op | None, inputs: tuple[Value, ...], name: str) -> None:
        self.op, self.inputs, self.name = op, inputs, name
        self.serial = next(_serials)  # the order of creation is the order of execution
        self.checkpoints = open_checkpoints.get()
        self.scope = open_scope.get()
        self.source = _users_line() if op else ""
        """The file and line that made it."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Whatever this process makes from it must come later in the order of creation."""
        global _serials
        if "scope" not in vars(self) | fields:  # as release 0.1 wrote it
            fields = {**fields, "scope": None, "source": ""}
            if fields["op"] is not None:
                fields = vars(made_again(fields["op"], fields["inputs"])) | {"name": fields["name"]}
        vars(self).update(fields)
        if next(_serials) <= self.serial:
            _serials = itertools.count(self.serial + 1)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def shape(self) -> Any:
        return SymbolicShape(self)

    @property
    def T(self) -> Value:
        return self.transpose()

    def reshape(self, *shape: Any) -> Value:
        return REGISTRY["reshape"].function(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Value:
        return REGISTRY["transpose"].function(self, axes[0] if len(axes) == 1 else axes or None)

    def __bool__(self) -> bool:
        # `parameter in parameters` compares leaves with ==, and means identity.
        if self.op and self.op.name in ("equal", "not_equal"):
            first, second = self.inputs
            alike = isinstance(first, type(second)) or isinstance(second, type(first))
            if alike and first.op is second.op is None:
                return (first is second) == (self.op.name == "equal")
        raise GraphError(f"{self.name} has no truth value while a graph is built: use ops.where")

    def __iter__(self) -> NoReturn:
        raise TypeError("a value's length is not known until it runs: index it, or use ops.split")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} is symbolic: compute with it through graph.ops and operators, and take "
            "numbers from forward, or from a parameter's .data"
        )

    def __pos__(self) -> Value:
        return self

    # int(), float(), range() and math give the same error.
    __index__ = __array__
    __hash__ = object.__hash__
    __getitem__ = _operator("slice")
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("not")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _equality("equal"), _equality("not_equal")
    sum, mean, max, min = _operator("sum"), _operator("mean"), _operator("max"), _operator("min")
    argmax, argmin, argsort = _operator("argmax"), _operator("argmin"), _operator("argsort")
    cumsum, cumprod = _operator("cumsum"), _operator("cumprod")
    scatter, scatter_add, topk = _operator("scatter"), _operator("scatter_add"), _operator("topk")
    any, all, var = _operator("any"), _operator("all"), _operator("var")
    astype, clip, repeat = _operator("astype"), _operator("clip"), _operator("repeat")
    round = __round__ = _operator("round")
    flatten, squeeze, swapaxes = _operator("flatten"), _operator("squeeze"), _operator("swapaxes")
    unsqueeze = _operator("expand_dims")


class Literal(Value):
    """A Python number, or None for an operand that was left out."""

    def __init__(self, number: float | None) -> None:
        super().__init__(None, (), repr(number))
        self.number = number


class _NumberOp(Op):
    """Computes a Python number on the host, from shapes and other numbers."""

    numbers = True
    differentiable = False

    def __init__(self, name: str, function: Callable[..., float]) -> None:
        self.name, self._function = name, function

    def infer(self, *operands: Any) -> None:
        return None

    def forward(self, ctx: Any, *operands: Any) -> float:
        try:
            result = self._function(*operands)
        except ArithmeticError as error:
            raise GraphError(f"{error}, on the sizes {operands}") from None
        if not isinstance(result, float) and not (type(result) is int and abs(result) < 2**63):
            raise GraphError(f"the sizes {operands} give a result that is no float and no int64")
        if self._function is operator.pow and isinstance(result, float):
            return evaluate_number("power", *operands)  # Python's has the platform's rounding
        return result


def _arithmetic(function: Callable[..., float], reflected: bool = False) -> Callable[..., Value]:
    name = f"__{'r' * reflected}{function.__name__}__"

    def method(self: Size, other: Any) -> Value:
        if hasattr(other, "item") and getattr(other, "shape", None) == ():
            other = other.item()
        if isinstance(other, int | float):
            other = Literal(other)
        elif not isinstance(other, Size):
            on_tensors = getattr(Value, name, None)
            return on_tensors(self, other) if on_tensors else NotImplemented
        operands = (other, self) if reflected else (self, other)
        return Size(_NumberOp("size", function), operands, "size")

    return method


class Size(Value):
    """A number that is known once the inputs' shapes are: `x.shape[i]`, and arithmetic on it."""

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)

    def __neg__(self) -> Value:  # type: ignore[override]
        return self * -1


def _size(axis: int, operand: Any) -> int:
    shape = operand.shape if isinstance(operand, Tensor) else ()
    if not -len(shape) <= axis < len(shape):
        raise GraphError(f"axis {axis} is out of range for shape {shape}")
    return shape[axis]


class SymbolicShape:
    """`value.shape`. Only its entries can be used, since the rank is not known yet."""

    def __init__(self, value: Value) -> None:
        self._value = value

    def __getitem__(self, axis: int) -> Size:
        if isinstance(axis, slice):
            self.__iter__()
        size = partial(_size, operator.index(axis))
        return Size(_NumberOp("shape", size), (self._value,), "shape")

    def __iter__(self) -> NoReturn:
        raise GraphError("a value's rank is not known until it runs: take x.shape[i] for each axis")
