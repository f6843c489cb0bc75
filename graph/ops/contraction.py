"""Contracting tensors whose axes have labels: in which order, and how one pair becomes a matmul."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import combinations
from math import prod
from typing import NamedTuple

from graph.core.context import Context
from graph.engines.tensor import Shape, Tensor, row_major
from graph.ops.common import reduce

Sizes = Mapping[str, int]
_Group = tuple[int, ...]  # the given terms that one term is the product of, in order
_SEARCHED = 6  # terms; the search for the best order tries 3**n splits


class Term(NamedTuple):
    """A tensor with a different letter for each axis."""

    tensor: Tensor
    labels: str

    def arranged(self, labels: str) -> Tensor:
        """A view with these axes. One that the term lacks has size 1."""
        t = self.tensor
        sizes, strides = dict(zip(self.labels, t.shape)), dict(zip(self.labels, t.strides))
        shape = tuple([sizes.get(label, 1) for label in labels])
        steps = tuple([strides.get(label, 0) for label in labels])
        return Tensor(t.buffer, t.offset, shape, steps, t.dtype)

    def grouped(self, groups: Sequence[str]) -> tuple[Tensor, Shape]:
        """A view with the axes in this order, and the shape in which each group is one axis."""
        sizes = dict(zip(self.labels, self.tensor.shape))
        shape = tuple([prod(sizes.get(label, 1) for label in group) for group in groups])
        return self.arranged("".join(groups)), shape

    def joins(self, labels: str) -> bool:
        """Whether these axes can be seen as one, without a copy."""
        view = self.arranged(labels)
        return view.view((view.size,)) is not None


class Step(NamedTuple):
    """Contracts two terms. Terms are numbered: those given, and then the result of each step."""

    left: int
    right: int
    labels: str


def among(labels: Iterable[str], kept: str) -> str:
    """The labels that are also in `kept`, each once and in their own order."""
    return "".join(dict.fromkeys(label for label in labels if label in kept))


def contraction_order(terms: Sequence[str], output: str, sizes: Sizes) -> list[Step]:
    """The steps with the fewest multiplications. With many terms, the first steps are greedy."""
    steps: list[Step] = []
    numbers: dict[_Group, int] = {(i,): i for i in range(len(terms))}  # of the terms that are left

    @cache
    def labels(group: _Group) -> str:
        others = "".join(term for i, term in enumerate(terms) if i not in group)
        inside = "".join(terms[i] for i in group)
        return among(inside, output + others) if len(group) < len(terms) else among(output, inside)

    def size(*groups: _Group) -> int:
        return prod(sizes[label] for label in set("".join(map(labels, groups))))

    def join(left: _Group, right: _Group) -> _Group:
        both = tuple(sorted(left + right))
        steps.append(Step(numbers.pop(left), numbers.pop(right), labels(both)))
        numbers[both] = len(terms) + len(steps) - 1
        return both

    def growth(pair: tuple[_Group, ...]) -> tuple[bool, int, int]:
        """What frees the most elements comes first, and an outer product last."""
        left, right = pair
        unrelated = not among(labels(left), labels(right))
        added = size(tuple(sorted(left + right))) - size(left) - size(right)
        return unrelated, added, size(left, right)

    @cache
    def best(groups: tuple[_Group, ...]) -> tuple[int, tuple, tuple]:
        """The least cost of joining these groups, and the two sides of the last step."""
        splits = []
        for count in range(1, len(groups)):
            for right in combinations(groups[1:], count):
                left = tuple([group for group in groups if group not in right])
                last = size(tuple(sorted(sum(left, ()))), tuple(sorted(sum(right, ()))))
                splits.append((best(left)[0] + best(right)[0] + last, left, right))
        return min(splits, default=(0, (), ()))

    def join_all(groups: tuple[_Group, ...]) -> _Group:
        _, left, right = best(groups)
        return join(join_all(left), join_all(right)) if left else groups[0]

    while len(numbers) > _SEARCHED:
        join(*min(combinations(numbers, 2), key=growth))
    join_all(tuple(numbers))
    return steps


def summed(ctx: Context, term: Term, labels: str) -> Term:
    """Sums over every axis but these, which are in the term's own order."""
    axes = tuple([axis for axis, label in enumerate(term.labels) if label not in labels])
    if not axes:
        return term
    return Term(reduce(ctx, term.tensor, axes, term.arranged(labels).shape), labels)


def contract(ctx: Context, a: Term, b: Term, labels: str, sizes: Sizes) -> Term:
    """The product of two terms, summed over the axes that they share and `labels` lacks.

    The order of a sum follows from the labels alone. Sizes and strides only decide what is copied.
    """
    shared = among(a.labels, b.labels)
    inner = "".join(label for label in shared if label not in labels)
    if not inner or len(shared) == len(a.labels) == len(b.labels):
        # A matmul of one row and one column, or with nothing to sum, would use one vector lane.
        every = among(a.labels, labels) + inner if inner else labels
        product = ctx.empty(tuple([sizes[label] for label in every]), a.tensor.dtype)
        ctx.map("multiply", product, a.arranged(every), b.arranged(every))
        result = summed(ctx, Term(product, every), every.removesuffix(inner))
        return Term(result.arranged(labels), labels)

    if labels[-1] not in b.labels or len(shared) == len(b.labels):
        a, b = b, a  # so that, where possible, the columns are the result's last axes
    rows, columns = _matrix_axes(a, b, labels), _matrix_axes(b, a, labels)
    batch = [label for label in labels if label not in rows + columns]
    left = ctx.reshape(*a.grouped([*batch, rows, inner]))
    right = ctx.reshape(*b.grouped([*batch, inner, columns]))

    # The kernel writes the axes in the order of `labels` if it can. Otherwise a view reorders them.
    shape = tuple([sizes[label] for label in labels])
    asked = Term(Tensor(None, 0, shape, row_major(shape), left.dtype), labels)
    direct = asked.joins(rows) and labels.endswith(columns) and columns
    order = labels if direct else "".join(batch) + rows + columns
    out = Term(ctx.empty(tuple([sizes[label] for label in order]), left.dtype), order)
    view, matrices = out.grouped([*batch, rows, columns])
    ctx.launch("matmul", (ctx.reshape(view, matrices),), (left, right), (None,))
    return Term(out.arranged(labels), labels)


def _matrix_axes(term: Term, other: Term, labels: str) -> str:
    """The axes that become the rows of `term`, or its columns, from those that `other` lacks.

    If they do not join, the outer ones can be batch axes, and `other` is read again for each of
    their indices. That is chosen when it moves less than a copy of `term` would.
    """
    own = "".join(label for label in labels if label in term.labels and label not in other.labels)
    strides = dict(zip(term.labels, term.tensor.strides))
    stored = "".join(sorted(own, key=lambda label: -abs(strides[label])))
    start = next(at for at in range(len(stored) + 1) if term.joins(stored[at:]))
    repeats = term.arranged(stored[:start]).size
    return stored[start:] if not start or repeats * other.tensor.size <= term.tensor.size else own
