"""Turns a record's samples into graphs, and runs one forward and backward."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from arena import Block
from graph.builder import Builder
from graph.core.access import custom_nodes
from graph.core.context import Context
from graph.core.leaves import apply
from graph.core.node import Node
from graph.core.op import Op
from graph.core.registry import Record, Sample
from graph.core.saver import block_behind
from graph.core.schedule import reachable
from graph.core.value import Value
from graph.engines.dtypes import is_narrow, kind_of
from graph.engines.tensor import Spec, Tensor
from graph.executor import Graph
from graph.verify.diff import compare, mismatch
from graph.verify.op_under_test import is_built_in
from graph.verify.report import Result, add_note
from graph.verify.tolerances import Limits, Tolerance, limits_of
from graph.verify.torch_subject import TorchNode

Arrays = dict[str, Any]
LAYOUTS = ("contiguous", "padded rows", "transposed with gaps")
FEW_ELEMENTS = 8
"""A gradient with fewer elements takes the scale of its tolerance from all the op's gradients."""


class Restride(Op):
    """Copies its operand, and in backward its gradient, into a strided view of a larger block.
    A graph makes its inputs contiguous, so this is the only way to hand an op another layout."""

    name = "restride"
    narrow = True

    def __init__(self, layout: str) -> None:
        self.layout = layout

    def infer(self, x: Tensor) -> Spec:
        return x.spec

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        if not x.shape:
            return x
        last = x.ndim - 1
        if self.layout == "padded rows":
            view = ctx.empty((*x.shape[:-1], x.shape[-1] + 3), x.dtype).narrow(last, 1, x.shape[-1])
        else:
            block = ctx.empty((*x.shape[:0:-1], 2 * x.shape[0]), x.dtype)
            backwards = block.narrow(last, 2 * x.shape[0] - 1, x.shape[0], -2)
            view = backwards.permute(range(last, -1, -1))
        return ctx.copy(view, x)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (self.forward(ctx, grad),)


@dataclass(frozen=True)
class Trial:
    """One sample in one dtype. Its arrays are named x0, x1... in the order of the arguments."""

    record: Record
    number: int
    sample: Sample
    inputs: Arrays
    dtype: str
    """The dtype of the run under test. The sample's floats were rounded to it."""
    nodes: Sequence[Node] = ()
    """Its custom nodes: the code that is the same on every engine."""
    scaled: bool = False
    """It came from `with_other_numbers`."""
    rounded_saves: bool = False
    """Its backward reads a value that its forward rounded to bfloat16."""

    @property
    def narrow(self) -> bool:
        return is_narrow(np.dtype(self.dtype))

    @property
    def limits(self) -> Limits:
        return limits_of(self.record, self.dtype, self.rounded_saves)

    @property
    def built_in(self) -> bool:
        return is_built_in(self.record)

    @property
    def in_pytorch(self) -> bool:
        return any(isinstance(node, TorchNode) for node in self.nodes)

    def place(self, layout: str = LAYOUTS[0], output: int = 0) -> str:
        words = f"sample {self.number}" + ", with other numbers" * self.scaled
        words += f", output {output}" if output else ""
        return words if layout == LAYOUTS[0] else f"{words}, {layout}"

    def upstream(self, shape: tuple[int, ...], seed: int, output: int) -> np.ndarray:
        return upstream(shape, seed, self.number, output, dtype=self.dtype)

    def widened(self, dtype: str = "float64") -> Trial:
        """The same numbers, already rounded, in a wider type."""
        return replace(self, inputs=widened(self.inputs, dtype))

    def with_other_numbers(self) -> Trial:
        """The same shapes, to show up a result that was kept from another call. The numbers stay
        close, but may still leave the op's domain."""
        inputs = {
            name: np.asarray(0.97 * x if is_float(x) else np.roll(x, 1), x.dtype)
            for name, x in self.inputs.items()
        }
        return replace(self, inputs=inputs, scaled=True)

    def call_with(self, operands: Sequence[Any]) -> Sample:
        """The sample, with these in place of its arrays."""
        remaining = iter(operands)
        return self.sample.map(lambda _: next(remaining))

    def values(
        self, builder: Builder, layout: str = LAYOUTS[0], only: str | None = None
    ) -> tuple[list[Value], list[Value]]:
        """Its inputs and its outputs. Each float input asks for a gradient, or `only` that one."""

        def strided(value: Any) -> Value:
            return value if layout == LAYOUTS[0] else apply(Restride(layout), value)

        leaves = [
            builder.input(name, x.dtype, is_float(x) and only in (None, name))
            for name, x in self.inputs.items()
        ]
        call = self.call_with([strided(leaf) for leaf in leaves])
        return leaves, [*map(strided, as_tuple(self.record.function(*call.args, **call.kwargs)))]

    def build(self, builder: Builder, layout: str = LAYOUTS[0], output: int | None = 0) -> Graph:
        """A graph of all the op's outputs. Backward seeds only the first, so the output to be
        differentiated is repeated in front of the others."""
        results = self.values(builder, layout)[1]
        return builder.build(results if output is None else [results[output], *results])


def note_limits(result: Result, trial: Trial, row: str) -> None:
    """Notes what weakens the check of this trial. `row` is the harness's key in `TOLERANCES`."""
    if own := trial.record.overrides.get(row):
        add_note(result, "its own limits: " + ", ".join(f"{k}={x:g}" for k, x in own.items()))
    if trial.in_pytorch:
        add_note(result, "it runs in PyTorch, whatever the engine")
    if trial.narrow and not trial.built_in and trial.record.tolerance != "model":
        add_note(result, 'held to one rounding: for several, give tolerance="model"')
    given = [*trial.sample.args, *trial.sample.kwargs.values()]
    nested = [
        it.values() if isinstance(it, dict) else it for it in given if type(it) in (tuple, dict)
    ]
    if any(isinstance(it, np.ndarray) and is_float(it) for group in nested for it in group):
        add_note(result, "an array in a tuple or dict is a constant, with no gradient: use a list")


def trials(record: Record, dtype: str, seed: int) -> Iterator[Trial]:
    for number, sample in enumerate(record.samples(np.random.default_rng(seed))):
        if not isinstance(sample, Sample):
            raise TypeError(f"samples must yield Sample objects, not {type(sample).__name__}")
        arrays: list[np.ndarray] = []
        sample.map(arrays.append)
        inputs = {f"x{i}": x.astype(dtype) if is_float(x) else x for i, x in enumerate(arrays)}
        trial = Trial(record, number, sample, inputs, dtype)
        if not trial.built_in:
            outputs = trial.values(Builder(engine="numpy"))[1]
            trial = replace(trial, nodes=custom_nodes(reachable(outputs)))
        if trial.narrow:
            g = trial.build(Builder(engine="numpy"), output=None)
            g.forward(**trial.inputs)
            trial = replace(trial, rounded_saves=has_rounded_saves(g))
        yield trial


def has_rounded_saves(g: Graph) -> bool:
    """Whether its first forward saved a bfloat16 tensor that is not an input or a parameter. What
    PyTorch saves cannot be seen, and nor can what lies in the frame of a loop, so both count."""

    def is_rounded(item: Any) -> bool:
        if not hasattr(item, "dtype") or not is_narrow(item.dtype):
            return isinstance(item, Block)
        if (block := block_behind(g.arena, item)) is None:
            return not isinstance(item, Tensor)
        return block.label not in g.feeds.names

    if any(isinstance(node, TorchNode) for node in custom_nodes(g.schedule.nodes)):
        return True
    return any(is_rounded(item) for kept in g._saved.sets.values() for item in kept.items())


def is_float(array: Any) -> bool:
    return kind_of(array.dtype) == "f"


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def widened(arrays: Arrays, dtype: str = "float64") -> Arrays:
    return {name: x.astype(dtype) if is_float(x) else x for name, x in arrays.items()}


def upstream(shape: tuple[int, ...], *seed: int, dtype: str = "float32") -> np.ndarray:
    """A seed gradient that is exact in float32 and in `dtype`. Nothing is near zero, which would
    hide errors."""
    rng = np.random.default_rng(seed)
    drawn = rng.uniform(0.5, 1.5, shape) * rng.choice([-1.0, 1.0], shape)
    return np.asarray(drawn, np.float32).astype(dtype).astype(np.float64)


def parameter_names(g: Graph) -> list[str]:
    """The parameters' names, numbered where they clash with each other or with an input's."""
    names = [parameter.name for parameter in g.parameters()]
    taken = [*names, *g.feeds.declared]
    return [name if taken.count(name) == 1 else f"{name}#{i}" for i, name in enumerate(names)]


def gradients(g: Graph, output: np.ndarray, seed: np.ndarray) -> Arrays:
    """Runs backward after a forward that gave `output`, and returns the gradients of the inputs and
    parameters. Every `.grad` is left as it was."""
    if not is_float(output):
        g.release_saved()
        return {}
    parameters = g.parameters()
    earlier = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        found = g.backward(seed)
        for name, p in zip(parameter_names(g), parameters):
            found[name] = p.grad_state.read() if p.grad_state else np.zeros(p.shape, p.dtype)
    finally:
        for parameter, grad in zip(parameters, earlier):
            parameter.grad = grad
    return found


def add_gradients(
    result: Result, got: Arrays, want: Arrays, tolerance: Tolerance | None, place: str
) -> None:
    for name in {**got, **want}:
        if name in got and name in want:
            # A few sums may all cancel, and then they are far smaller than their terms.
            scale = [want[name]] if np.size(want[name]) >= FEW_ELEMENTS else want.values()
            diff = compare(got[name], want[name], tolerance and tolerance.over(*scale))
            result.add(diff.at(place), name)
        else:
            result.add(mismatch("only one side has this gradient").at(place), name)
