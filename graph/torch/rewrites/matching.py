"""Patterns over the calls of a program, written as the formulas that they stand for:

    x = Tensor("x")
    silu = x * Op(aten.sigmoid, self=x)

A product matches however its factors are ordered and grouped, and whether it is written with
`mul`, `div`, `pow` or `rsqrt`. So does a sum. Matching backtracks, and gives every way to match.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations
from math import isclose, isfinite
from typing import Any

from graph.torch.ir.program import Call, Var
from graph.torch.ir.schemas import aten, defaults

_DEPTH = 6  # the most calls, one inside another, that make up one product or sum
_POWERS = {aten.square: 2, aten.sqrt: 0.5, aten.rsqrt: -0.5, aten.reciprocal: -1}


class Match:
    """What each name stands for, and the `calls` that the pattern has covered. It never changes."""

    def __init__(self, root: Var, calls: tuple[Call, ...] = (), /, **named: Any) -> None:
        self.root, self.calls, self.named = root, calls, named

    def __getitem__(self, name: str) -> Any:
        """None for a name that this form of the pattern does not have."""
        return self.named.get(name)

    def extended(self, calls: Sequence[Call] = (), /, **named: Any) -> Match:
        return Match(self.root, (*self.calls, *calls), **(self.named | named))


class Pattern:
    def match(self, item: Any, found: Match) -> Iterator[Match]:
        raise NotImplementedError

    def __mul__(self, other: Pattern | float) -> Product:
        a, b = _as_product(self), _as_product(other)
        return Product(a.number * b.number, [*a.factors, *b.factors])

    def __pow__(self, power: float) -> Product:
        return Product(1, [(self, power)])

    def __truediv__(self, other: Pattern | float) -> Product:
        return self * other**-1

    def __neg__(self) -> Product:
        return self * -1

    def __add__(self, other: Pattern | float) -> Sum:
        return Sum(0, [self, other]) if isinstance(other, Pattern) else Sum(other, [self])

    def __sub__(self, other: Pattern) -> Sum:
        return self + -other

    def __or__(self, other: Pattern) -> Either:
        return Either(self, other)

    __rmul__, __radd__ = __mul__, __add__


class Named(Pattern):
    """Any argument that passes the test. A name that comes twice stands for the same thing."""

    def __init__(self, name: str, test: Callable[[Any], bool] = lambda _: True) -> None:
        self.name, self.test = name, test

    def match(self, item: Any, found: Match) -> Iterator[Match]:
        if found.named.get(self.name, item) == item and self.test(item):
            yield found.extended(**{self.name: item})


class Tensor(Named):
    """A tensor with the dtype of the whole pattern's result."""

    def match(self, item: Any, found: Match) -> Iterator[Match]:
        if isinstance(item, Var) and item.dtype == found.root.dtype:
            yield from super().match(item, found)


class Either(Pattern):
    def __init__(self, *forms: Pattern) -> None:
        self.forms = forms

    def match(self, item: Any, found: Match) -> Iterator[Match]:
        for form in self.forms:
            yield from form.match(item, found)


class Both(Pattern):
    def __init__(self, *patterns: Pattern) -> None:
        self.patterns = patterns

    def match(self, item: Any, found: Match) -> Iterator[Match]:
        return _match_all([(it, item) for it in self.patterns], found)


class Op(Pattern):
    """The result of any overload of these ops. An argument that is not given must have its default,
    and one that the overload lacks is passed over. A list matches item by item."""

    def __init__(self, /, *ops: Any, **args: Any) -> None:
        self.ops, self.args = ops, args

    def match(self, item: Any, found: Match) -> Iterator[Match]:
        if op_of(item) in self.ops:
            wanted = defaults(item.call.op) | self.args
            pairs = [(wanted.get(name, ...), it) for name, it in item.call.args.items()]
            yield from _match_all(pairs, found.extended([item.call]))


_Parts = tuple[float, list[tuple[Var, float]], list[Call]]
"""A number, tensors that each have a power or a weight, and the calls that put them together."""


class Product(Pattern):
    """A number times each of the factors to its power. The number may be `Named`."""

    def __init__(self, number: Any, factors: Sequence[tuple[Pattern, float]]) -> None:
        self.number, self.factors = number, factors

    def match(self, item: Any, found: Match, weight: float = 1) -> Iterator[Match]:
        most = sum(max(1, int(power)) for _, power in self.factors)
        for number, factors, calls in _products(item, most, _DEPTH):
            for order in permutations(factors) if len(factors) == len(self.factors) else ():
                if all(a[1] == b[1] for a, b in zip(self.factors, order)):
                    pairs = [(a[0], b[0]) for a, b in zip(self.factors, order)]
                    numbers = self.number, number * weight
                    yield from _match_all([numbers, *pairs], found.extended(calls))


class Sum(Pattern):
    """A number plus the terms. The number may be `Named`."""

    def __init__(self, number: Any, terms: Sequence[Pattern]) -> None:
        self.number, self.terms = number, [*map(_as_product, terms)]

    def match(self, item: Any, found: Match) -> Iterator[Match]:
        for number, terms, calls in _sums(item, len(self.terms), _DEPTH):
            for order in permutations(terms) if len(terms) == len(self.terms) else ():
                pairs = [(it, var, weight) for it, (var, weight) in zip(self.terms, order)]
                yield from _match_all([(self.number, number), *pairs], found.extended(calls))


def op_of(item: Any) -> Any:
    """The ATen op that gives a variable, without its overload. None for anything else."""
    call = item.call if isinstance(item, Var) else None
    return getattr(call.op, "overloadpacket", None) if call and not call.written else None


def number_of(item: Any) -> Any:
    """The value of a Python number, or of a constant with no axes. None for anything else."""
    if isinstance(item, Var) and item.constant is not None and not item.ndim:
        item = None if item.requires_grad else item.constant.item()
    return item if isinstance(item, int | float) else None


def _as_product(item: Pattern | float) -> Product:
    if isinstance(item, Product):
        return item
    return Product(1, [(item, 1)]) if isinstance(item, Pattern) else Product(item, [])


def _match_all(pairs: Sequence[tuple[Any, ...]], found: Match) -> Iterator[Match]:
    """Each is what is wanted, what is there, and any further arguments of `match`."""
    if not pairs:
        yield found
        return
    (wanted, item, *more), *rest = pairs
    if isinstance(wanted, Pattern):
        for partial in wanted.match(item, found, *more):
            yield from _match_all(rest, partial)
    elif isinstance(wanted, list):
        if isinstance(item, list) and len(item) == len(wanted):
            yield from _match_all([*zip(wanted, item), *rest], found)
    elif wanted == item or _within_rounding(wanted, item):
        yield from _match_all(rest, found)


def _within_rounding(wanted: Any, item: Any) -> bool:
    """A constant such as the root of 2 is often written to the precision of float32."""
    irrational = isinstance(wanted, float) and wanted != round(wanted, 6)
    return irrational and isinstance(item, float) and isclose(wanted, item, rel_tol=2e-7)


def _products(item: Any, most: int, depth: int) -> Iterator[_Parts]:
    """The ways to read an item as a product of at most so many tensors, the finest first."""
    if (number := number_of(item)) is not None:
        if number and isfinite(number):
            yield number, [], []
        return
    op = op_of(item) if depth else None
    call, args = item.call, item.call.args if op else {}
    power = number_of(args["exponent"]) if op is aten.pow else _POWERS.get(op)
    if op is aten.mul or (op is aten.div and args.get("rounding_mode") is None):
        sign = 1 if op is aten.mul else -1
        for a, left, first in _products(args["self"], most, depth - 1):
            for b, right, second in _products(args["other"], most - len(left), depth - 1):
                factors = _merged([*left, *[(var, sign * power) for var, power in right]])
                yield a * (b if sign > 0 else 1 / b), factors, [call, *first, *second]
    elif op is aten.neg:
        for number, factors, calls in _products(args["self"], most, depth - 1):
            yield -number, factors, [call, *calls]
    elif power == -1:
        for number, factors, calls in _products(args["self"], most, depth - 1):
            yield 1 / number, [(var, -power) for var, power in factors], [call, *calls]
    elif power and most and isinstance(args["self"], Var):
        yield 1, [(args["self"], power)], [call]  # no further: the root of a square is not x
    if most:
        yield 1, [(item, 1)], []


def _merged(factors: list[tuple[Var, float]]) -> list[tuple[Var, float]]:
    """Joins whole, positive powers of one tensor. Others would differ at or below zero."""
    whole: dict[Var, float] = {}
    others = []
    for var, power in factors:
        if power > 0 and power % 1 == 0:
            whole[var] = whole.get(var, 0) + power
        else:
            others.append((var, power))
    return [*whole.items(), *others]


def _sums(item: Any, most: int, depth: int) -> Iterator[_Parts]:
    """The ways to read an item as a sum of at most so many tensors, the finest first."""
    if (number := number_of(item)) is not None:
        yield number, [], []
        return
    op = op_of(item) if depth else None
    if op in (aten.add, aten.sub) and (alpha := number_of(item.call.args["alpha"])):
        args, sign = item.call.args, alpha if op is aten.add else -alpha
        for a, left, first in _sums(args["self"], most, depth - 1):
            for b, right, second in _sums(args["other"], most - len(left), depth - 1):
                terms = [*left, *[(var, sign * weight) for var, weight in right]]
                yield a + sign * b, terms, [item.call, *first, *second]
    if most:
        yield 0, [(item, 1)], []
