"""Symbolic sizes and floats, and the guards under which a trace holds for other ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import LocalSource
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
MAX_ROUNDINGS = 3
Numbers = Sequence[float]


def expression(number: Any) -> Any:
    """The expression behind one of PyTorch's symbolic numbers. Anything else stays as it is."""
    if not isinstance(number, SYMBOLIC):
        return number
    if number.node.expr.free_symbols:
        return number.node.expr
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(number)](number)


def is_expression(item: Any) -> bool:
    return isinstance(item, sympy.Basic)


def release_shape_envs() -> None:
    """PyTorch caches the methods of `ShapeEnv` by their arguments, `self` among them, and some with
    no limit. So each trace's symbols and fake tensors would last as long as the process."""
    for method in vars(ShapeEnv).values():
        if hasattr(method, "cache_clear"):
            method.cache_clear()


class Symbols:
    """One symbol for each number of a call: the sizes of its tensors, and its floats."""

    def __init__(self) -> None:
        self.env = ShapeEnv(
            duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self._symbols: list[sympy.Symbol] = []
        self._fixed: list[Any] = []
        self.floats: set[sympy.Symbol] = set()

    def add(self, number: Any, varies: bool = True) -> Any:
        """What stands for the call's next number. PyTorch's shape rules take it that a symbolic
        size is at least 2, so smaller ones stay as they are."""
        source = LocalSource(f"n{len(self._symbols)}")
        if isinstance(number, float):
            varies = varies and number - number == 0  # sympy would reason wrongly from inf or NaN
        else:
            varies = varies and number >= 2
        if not varies:
            symbol = sympy.Symbol(source.local_name)
            self._fixed.append((len(self._symbols), repr(number)))
        elif isinstance(number, float):
            symbol = self.env.create_unspecified_symbol(number, source, DimDynamic.DYNAMIC)
            self.floats.add(symbol)
            number = self.env.create_symfloatnode(symbol, hint=number)
        else:
            symbol = self.env.create_symbol(number, source, DimDynamic.DYNAMIC)
            self.env.guards.append(_AtLeastTwo(symbol))
            number = self.env.create_symintnode(symbol, hint=number)
        self._symbols.append(symbol)
        return number

    def add_unknown(self, is_float: bool) -> Any:
        """A number that only a run will tell. It follows the call's numbers."""
        env = self.env
        with env.ignore_fresh_unbacked_symbols():
            number = env.create_unbacked_symfloat() if is_float else env.create_unbacked_symint()
        self._symbols.append(number.node.expr)
        return number

    def drop_unknown(self, symbol: sympy.Symbol) -> None:
        self._symbols.remove(symbol)

    def keep_simple(self, sizes: Sequence[Any]) -> None:
        """Fixes the symbols that make a size too involved. With an image's padded windows, say,
        sympy takes minutes over what a trace for each size does in a second."""
        for size in sizes:
            if isinstance(size, torch.SymInt) and _roundings(size.node.expr) > MAX_ROUNDINGS:
                parts = filter(_is_rounding, sympy.preorder_traversal(size.node.expr))
                inner = {symbol for part in parts for symbol in part.free_symbols}
                for symbol in filter(inner.__contains__, self._symbols):
                    self.env.evaluate_expr(symbol)

    def function(self, expressions: Sequence[Any]) -> Callable[[Numbers], list[Any]]:
        """A function from a call's numbers to the values of these expressions."""
        return eval(f"lambda n: [{', '.join(self._sources(expressions))}]", {**SYMPY_INTERP})

    def guard(self) -> Callable[[Numbers], bool]:
        """A function that tells whether all that the trace assumed is true of a call's numbers."""
        tests = [f"repr(n[{position}]) == {text!r}" for position, text in self._fixed]
        # In order, since a guard may divide by what an earlier one found not to be zero.
        tests += self._sources(dict.fromkeys(guard.expr for guard in self.env.guards))
        return eval(f"lambda n: ({') and ('.join(tests) or True})", {**SYMPY_INTERP})

    @property
    def vary(self) -> bool:
        """Whether any of the call's numbers is symbolic."""
        return bool(self.env.backed_var_to_val)

    def _sources(self, expressions: Any) -> list[str]:
        printer = _Printer({symbol: f"n[{i}]" for i, symbol in enumerate(self._symbols)})
        return [printer.doprint(it) for it in expressions]


def _is_rounding(expr: Any) -> bool:
    """Whether it is a quotient, a remainder, a maximum or the like."""
    return not (expr.is_Atom or expr.is_Add or expr.is_Mul or expr.is_Pow)


def _roundings(expr: Any) -> int:
    return sum(map(_is_rounding, sympy.preorder_traversal(expr)))


class _AtLeastTwo:
    def __init__(self, symbol: sympy.Symbol) -> None:
        self.expr = sympy.GreaterThan(symbol, 2, evaluate=False)


class _Printer(PythonPrinter):
    def __init__(self, names: dict[sympy.Symbol, str]) -> None:
        super().__init__()
        self._names = names

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return self._names[symbol]

    def _print_Float(self, number: sympy.Float) -> str:
        return repr(float(number))  # with every digit
