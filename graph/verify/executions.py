"""The part of invariance that runs one training step in each way: walked, replayed, compiled, and
on several threads."""

from __future__ import annotations

from collections.abc import Iterator

from graph.builder import Builder
from graph.engines.native import NativeEngine
from graph.executor import Graph
from graph.verify.batches import add_rows, limit_of
from graph.verify.diff import BITWISE, compare
from graph.verify.engine_under_test import Candidate, engine_class
from graph.verify.layouts import Config, Workload
from graph.verify.reference import other_engine
from graph.verify.report import GRADIENT_OF, Result
from graph.verify.run_sample import Arrays, parameter_names, widened
from graph.verify.tolerances import limits
from graph.verify.workloads import gpt_loss, tokens

THREADS = 1, 2, 5
COPIES = 4
"""The native engine gets this many copies of the samples, since it runs a small kernel on one
thread."""


def _step(g: Graph, feeds: Arrays, compiled: bool = False) -> Arrays:
    for parameter in g.parameters():
        parameter.grad = None
    loss, logits = g.compile(backward=True)(**feeds) if compiled else g.forward(**feeds)
    if not compiled:
        g.backward()
    named = zip(parameter_names(g), g.parameters())
    grads = {GRADIENT_OF + name: p.grad_state.read() for name, p in named if p.grad_state}
    return {"loss": loss, "logits": logits, **grads}


def _other_ways(g: Graph, feeds: Arrays) -> Iterator[tuple[str, str, Arrays]]:
    """Yields the name of each way to run the step, what sets that way apart, and its results."""
    _step(g, feeds)
    yield "replayed", "replay", _step(g, feeds)
    yield "compiled", "compilation", _step(g, feeds, compiled=True)
    yield "compiled forward", "compilation", dict(zip(("loss", "logits"), g.compile()(**feeds)))
    if isinstance(g.engine, NativeEngine):
        for g.engine.threads in THREADS:
            yield f"{g.engine.threads} threads", "threads", _step(g, feeds)


def check_executions(candidate: Candidate, accuracy: Result, invariant: Result) -> None:
    kind, dtype, seed = engine_class(candidate.engine), candidate.dtype, candidate.seed
    samples = tokens(dtype, seed) * (COPIES if issubclass(kind, NativeEngine) else 1)
    (batch,) = Workload(samples).batches(Config(padding="right"), seed)
    feeds = batch.inputs | {"positions": batch.positions, "mask": batch.mask}
    walked = _step(gpt_loss(candidate.builder(), dtype), feeds)
    # The candidate's own builder watches every launch, and a replay that is watched is not fused.
    g = gpt_loss(Builder(candidate.arena, kind, seed), dtype)
    for way, transform, found in _other_ways(g, feeds):
        diffs = {name: compare(got, walked[name], BITWISE) for name, got in found.items()}
        add_rows(invariant, diffs, (way, "walked"), transform)
    exact = _step(gpt_loss(Builder(engine=other_engine(candidate)), "float64"), widened(feeds))
    row = limits(dtype, "model")
    diffs = {name: compare(walked[name], x, limit_of(name, row)) for name, x in exact.items()}
    add_rows(accuracy, diffs, ("walked", "float64 reference"), "precision")
