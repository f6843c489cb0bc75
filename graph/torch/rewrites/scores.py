"""Attention's two products, and what happens to its scores before the softmax."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.rewrites.matching import (
    Both,
    Either,
    Match,
    Named,
    Op,
    Pattern,
    Product,
    Tensor,
    number_of,
    op_of,
)

_MOST_STEPS = 8


class Orders(NamedTuple):
    """The permutations that make a product (..., i, k) @ (..., k, j), and that give its result."""

    left: list[int]
    right: list[int]
    result: list[int]


class Matmul(Pattern):
    """A batched product by `matmul`, `bmm` or `einsum`. Its `Orders` get the name."""

    def __init__(self, name: str, left: Pattern, right: Pattern) -> None:
        self.name = name
        self._plain = Op(aten.matmul, aten.bmm, aten.mm, self=left, other=right, mat2=right)
        self._einsum = Op(aten.einsum, tensors=[left, right], equation=Named(f"{name} equation"))

    def match(self, item: Any, found: Match) -> Iterator[Match]:
        for match in (self._plain | self._einsum).match(item, found):
            if item.ndim < 2 or any(it.ndim != item.ndim for it in item.call.operands):
                continue
            if op_of(item) is not aten.einsum:
                yield match.extended(**{self.name: Orders(*[[*range(item.ndim)]] * 3)})
            elif orders := _orders(item.call.args["equation"], item.call.operands):
                yield match.extended(**{self.name: orders})


def _orders(equation: str, operands: list[Var]) -> Orders | None:
    ndim = operands[0].ndim
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    terms = [it.replace("...", "0123456789"[: ndim + 3 - len(it)]) for it in terms]
    if len(terms) != 3 or any(len(set(it)) != ndim for it in terms):
        return None
    left, right, result = terms
    batch = [it for it in left if it in right and it in result]
    rows, columns, summed = set(left) - set(right), set(right) - set(left), set(left) - set(result)
    if len(batch) != ndim - 2 or {*batch, *rows, *columns} != set(result):
        return None
    orders = Orders(
        [left.index(it) for it in (*batch, *rows, *summed)],
        [right.index(it) for it in (*batch, *summed, *columns)],
        [[*batch, *rows, *columns].index(it) for it in result],
    )
    # Unlike a matmul, an einsum broadcasts the axis that it sums.
    fits = operands[0].shape[orders.left[-1]] == operands[1].shape[orders.right[-2]]
    return orders if fits else None


class Regrouped(Pattern):
    """The pattern as it is, or under a reshape of all but its last two axes."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern

    def match(self, item: Any, found: Match) -> Iterator[Match]:
        yield from self.pattern.match(item, found)
        if op_of(item) in (aten.view, aten.reshape):
            source = item.call.args["self"]
            if source.shape[-2:] == item.shape[-2:]:
                yield from self.pattern.match(source, found.extended([item.call]))


def _is_number(item: Any) -> bool:
    return number_of(item) is not None


def _is_one_for_all_keys(item: Any) -> bool:
    return isinstance(item, Var) and item.shape[-1:] in ((), (1,))


def _scaled(name: str) -> Pattern:
    return Product(Named(f"{name} scale"), [(Tensor(name), 1)])


_scores, _bias, _alpha = Tensor("scores"), Tensor("bias"), Named("alpha", _is_number)
_fill, _factor = Named("fill", _is_number), Named("factor", _is_one_for_all_keys)
_STEP = Either(
    Product(Named("scale"), [(_scores, 1)]),
    Op(aten.mul, self=_scores, other=_factor) | Op(aten.mul, self=_factor, other=_scores),
    Op(aten.div, self=_scores, other=_factor, rounding_mode=None),
    Op(aten.add, aten.sub, self=_scores, other=_bias, alpha=_alpha),
    Op(aten.add, self=_bias, other=_scores),
    Op(aten.masked_fill, self=_scores, mask=Named("hidden"), value=_fill),
    Op(aten.where, condition=Named("seen"), self=_scores, other=_fill),
    Op(aten.where, condition=Named("hidden"), self=_fill, other=_scores),
)
_PRODUCT = Either(
    Matmul("first", _scaled("q"), _scaled("k")),
    Op(
        aten.baddbmm,
        self=_bias,
        batch1=_scaled("q"),
        batch2=_scaled("k"),
        beta=Named("beta", _is_number),
        alpha=_alpha,
    ),
)


class Scores(Pattern):
    """q times k, and then scales and masks in any order. It names these "steps": each is the match
    of one, whose root is the scores after it."""

    def match(self, item: Any, found: Match, later: tuple[Match, ...] = ()) -> Iterator[Match]:
        for here in Regrouped(Tensor("here")).match(item, Match(item)):
            scores, covered = here["here"], found.extended(here.calls)
            for match in Both(Tensor("product"), _PRODUCT).match(scores, covered):
                yield match.extended(steps=later)
            for step in _STEP.match(scores, Match(scores)) if len(later) < _MOST_STEPS else ():
                if step.calls and step["scores"].shape == scores.shape:
                    further = covered.extended(step.calls)
                    yield from self.match(step["scores"], further, (step, *later))
