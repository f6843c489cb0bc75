"""Einstein summation."""

from __future__ import annotations

import re
import string
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from graph.core.context import Context
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.op import Op
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.arrays import check_shape
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.contraction import Step, Term, among, contract, contraction_order, summed
from graph.ops.selection import where
from graph.ops.slicing import arange
from graph.ops.view import broadcast_to

__all__ = ["einsum"]

_SUBSCRIPTS = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def _parse(subscripts: Any, count: int) -> tuple[list[str], str]:
    """The subscripts of each operand, and of the result."""
    if not isinstance(subscripts, str):
        raise GraphError(f"einsum: the subscripts come first, as a string, not {subscripts!r}")
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    for term in (*terms, output):
        if not _SUBSCRIPTS.fullmatch(term):
            raise GraphError(
                f"einsum: {term!r} in the subscripts {subscripts!r} must be letters, with at most "
                "one '...'"
            )
    if len(terms) != count:
        raise GraphError(
            f"einsum: the subscripts {subscripts!r} are for {len(terms)} operands, not {count}"
        )
    if not arrow:
        once = [letter for letter in filter(str.isalpha, left) if left.count(letter) == 1]
        return terms, "..." + "".join(sorted(once))
    for letter in filter(str.isalpha, output):
        if letter not in left or output.count(letter) > 1:
            fault = "twice" if letter in left else "and no operand has"
            raise GraphError(f"einsum: the result of {subscripts!r} has {letter!r} {fault}")
    return terms, output


class _Plan(NamedTuple):
    """Each axis has one label. Those behind '...' have digits, which count from its end."""

    axes: list[str]  # of each operand, with "_" for an axis of size 1 that broadcasts
    output: str
    sizes: dict[str, int]
    terms: list[str]  # what is left of each operand after its diagonals and its own sums
    steps: list[Step]


def _labels(term: str, shape: Shape, position: int) -> str:
    spare = len(shape) - len(term.replace("...", ""))
    if spare < 0 or (spare and "..." not in term):
        raise GraphError(
            f"operand {position} has shape {shape}, which does not fit its subscripts {term!r}"
        )
    return term.replace("...", string.digits[:spare][::-1])


def _sizes(terms: Sequence[str], shapes: Sequence[Shape]) -> dict[str, int]:
    """Between operands, a size of 1 broadcasts. Along a diagonal it does not."""
    sizes: dict[str, int] = {}
    for position, (labels, shape) in enumerate(zip(terms, shapes)):
        for label, n in zip(labels, shape):
            known, first = sizes.get(label, 1), shape[labels.index(label)]
            if n != first or (n != known and 1 not in (n, known)):
                name = repr(label) if label.isalpha() else "an axis of '...'"
                other = known if n == first else first
                raise GraphError(
                    f"{name} has size {n} in operand {position}, and {other} before that: "
                    f"the shapes are {', '.join(map(str, shapes))}"
                )
            sizes[label] = known if n == 1 else n
    return sizes


@lru_cache(maxsize=256)
def _plan(subscripts: tuple[str, ...], result: str, shapes: tuple[Shape, ...]) -> _Plan:
    given = [_labels(term, shape, i) for i, (term, shape) in enumerate(zip(subscripts, shapes))]
    sizes = _sizes(given, shapes)
    output = result.replace("...", among(reversed(string.digits), "".join(given)))
    axes = [
        "".join(label if n == sizes[label] else "_" for label, n in zip(labels, shape))
        for labels, shape in zip(given, shapes)
    ]
    terms = [
        among(own.replace("_", ""), "".join([output, *axes[:i], *axes[i + 1 :]]))
        for i, own in enumerate(axes)
    ]
    return _Plan(axes, output, sizes, terms, contraction_order(terms, output, sizes))


def _as_term(x: Tensor, axes: str) -> Term:
    """A view with one axis for each label, which is the diagonal where a label repeats."""
    labels = among(axes, axes.replace("_", ""))
    shape = tuple([x.shape[axes.index(label)] for label in labels])
    strides = [sum(s for at, s in zip(axes, x.strides) if at == label) for label in labels]
    return Term(Tensor(x.buffer, x.offset, shape, tuple(strides), x.dtype), labels)


class Einsum(Op):
    name = "einsum"

    def __init__(self, terms: Sequence[str], output: str) -> None:
        self.terms, self.output = tuple(terms), output
        self.floats = tuple(range(len(terms)))

    def plan(self, operands: Sequence[Any]) -> _Plan:
        return _plan(self.terms, self.output, tuple([x.shape for x in operands]))

    def infer(self, *operands: Tensor) -> Spec:
        plan = self.plan(operands)
        for step in plan.steps[:-1]:
            check_shape(tuple([plan.sizes[label] for label in step.labels]), "a partial product")
        return Spec(tuple([plan.sizes[label] for label in plan.output]), operands[0].dtype)

    def forward(self, ctx: Context, *operands: Tensor) -> Tensor:
        plan = self.plan(operands)
        terms = {
            i: summed(ctx, _as_term(x, axes), labels)
            for i, (x, axes, labels) in enumerate(zip(operands, plan.axes, plan.terms))
        }
        needs = _needs(ctx, plan)
        for number, (left, right, labels) in enumerate(plan.steps, len(operands)):
            a, b = terms.pop(left), terms.pop(right)
            ctx.save(a.tensor if needs[right] else None, b.tensor if needs[left] else None)
            terms[number] = contract(ctx, a, b, labels, plan.sizes)
        return terms.popitem()[1].arranged(plan.output)

    def backward(self, ctx: Context, grad: Tensor) -> list[Tensor | None]:
        plan = self.plan(ctx.inputs)
        needs, count = _needs(ctx, plan), len(plan.terms)
        labels = [*plan.terms, *(step.labels for step in plan.steps)]
        grads = {len(labels) - 1: Term(grad, plan.output)}
        for at, (left, right, _) in reversed([*enumerate(plan.steps)]):
            upstream, (a, b) = grads.pop(count + at, None), ctx.saved[2 * at : 2 * at + 2]
            for wanted, other in (right, Term(a, labels[left])), (left, Term(b, labels[right])):
                if upstream is not None and needs[wanted]:
                    grads[wanted] = contract(ctx, upstream, other, labels[wanted], plan.sizes)
        return [
            _spread(ctx, grads[i], plan.axes[i], ctx.inputs[i].shape) if needs[i] else None
            for i in range(count)
        ]

    def vjp(self, ctx: Context, grad: Operand, *operands: Operand) -> list[Value | None]:
        plan = self.plan(operands)
        grads: list[Value | None] = [None] * len(operands)
        for i, (x, axes, labels) in enumerate(zip(operands, plan.axes, plan.terms)):
            if not ctx.needs[i]:
                continue
            others = Einsum([plan.output, *plan.axes[:i], *plan.axes[i + 1 :]], labels)
            found = apply(others, grad, *operands[:i], *operands[i + 1 :])
            firsts = [axes.index(label) for label in labels]
            found = found.reshape([n if at in firsts else 1 for at, n in enumerate(x.shape)])
            for at, label in enumerate(axes):
                if label != "_" and (first := axes.index(label)) < at:
                    found = where(_places(x.shape, at) == _places(x.shape, first), found, 0)
            grads[i] = broadcast_to(found, x.shape)
        return grads


def _needs(ctx: Context, plan: _Plan) -> list[bool]:
    """For each term, given or made, whether backward needs its gradient."""
    needs = list(ctx.needs)
    for step in plan.steps:
        needs.append(needs[step.left] or needs[step.right])
    return needs


def _spread(ctx: Context, grad: Term, axes: str, shape: Shape) -> Tensor:
    """The gradient of an operand, from that of what was left after its diagonals and sums."""
    named = axes.replace("_", "")
    if len(set(named)) == len(named):
        return grad.arranged(axes).broadcast(shape)
    total = ctx.full(shape, grad.tensor.dtype, 0)
    diagonal = _as_term(total, axes)
    ctx.copy(diagonal.tensor, grad.arranged(diagonal.labels))
    return total


def _places(shape: Shape, axis: int) -> Value:
    """Each element's index along one axis."""
    return arange(shape[axis]).reshape(shape[axis], *[1] * (len(shape) - axis - 1))


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    calls: list[tuple[Any, ...]] = [
        ("bqhd,bkhd->bhqk", (2, 3, 2, 3), (2, 2, 2, 3)),
        ("bcl,oc->bol", (2, 3, 5), (2, 3)),
        ("...ij,...j", (2, 1, 2, 3), (3, 3)),
        ("bi,bi->b", (3, 5), (3, 1)),
        ("iij,j,k->ik", (3, 3, 2), (2,), (3,)),
        ("ij,jk,kl", (3, 2), (2, 3), (3, 1)),
        ("ii", (3, 3)),
        ("ij,jk->ki", (3, 0), (0, 2)),
    ]
    for subscripts, *shapes in calls:
        yield Sample(subscripts, *[rng.normal(size=shape) for shape in shapes])


@register(
    _samples,
    lambda torch, *args: torch.einsum(*args),
    tolerance="accumulating",
    differs="Like matmul, it computes in floats.",
)
def einsum(subscripts: str, *operands: Any) -> Value:
    """Sums of products, as in `einsum("bqd,bkd->bqk", q, k)`.

    With no "->", the result has the letters that appear once, in alphabetical order. A letter that
    repeats in one operand takes its diagonal, "..." stands for any other axes, and a size of 1
    broadcasts. Three or more operands are multiplied in the cheapest order for their shapes.
    """
    return apply(Einsum(*_parse(subscripts, len(operands))), *operands)
