"""Runs a scan's iterations forward and backward, and decides where their saves lie.

There are three places. Where buffers are leased, each iteration pins a block of its own. In a
workspace they share one buffer. In a lean pass forward keeps only the carry at the start of each
segment of about sqrt(length) iterations, and backward runs each segment again. All three run the
same launches on the same values, so they have the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import isqrt
from typing import Any

from graph.compile.record.tracer import Tracer
from graph.compile.replay.loop import Body, Port, launch_loop, port_like
from graph.core.context import Context, Pass
from graph.engines.dtypes import BOOL
from graph.engines.tensor import Spec, Tensor
from graph.loops.iteration import Iteration

Memory = dict[Port, Tensor]
Tensors = Mapping[int, Tensor]
"""By position among the operands or the results. Time runs in the order of the iterations."""


def forward(
    ctx: Context,
    plan: Iteration,
    plain: Iteration,
    count: int,
    operands: Tensors,
    ys: Tensors,
) -> None:
    """Updates the carry among `operands`, and fills `ys`. `plain` is `plan` with no gradients."""
    carry = plan.graph.carry
    frames, segmented = None, plan is not plain and ctx.mode.lean and count > 3
    if segmented:
        segments = -(-count // isqrt(count))
        starts = {i: ctx.empty((segments, *operands[i].shape), operands[i].dtype) for i in carry}
        moving, fixed = _forward_memory(ctx, plain, operands, ys)

        def segment(
            ctx: Context, length: int, starts: Tensors, moving: Memory, fixed: Memory
        ) -> None:
            for i, start in starts.items():
                ctx.copy(start, fixed[plain.operands[i].buffer])
            launch_loop(ctx, plain.forward, length, moving, fixed)

        _by_segment(ctx, segment, count, starts, moving, fixed)
        kept = {**operands, **starts}
    else:
        moving, fixed = _forward_memory(ctx, plan, operands, ys)
        if isinstance(ctx.engine, Tracer) and not ctx.engine.leases:
            frames = moving[plan.frame] = ctx.empty((count, plan.frame.nbytes), BOOL)
        launch_loop(ctx, plan.forward, count, moving, {**fixed, plan.frame: None})
        read = set(plan.backward.ports)
        kept = {i: t for i, t in operands.items() if plan.operands[i].buffer in read}
    ctx.save(plan, segmented, (*kept,), frames, *kept.values())


def backward(ctx: Context, count: int, grads: Tensors, y_grads: Tensors) -> None:
    """Updates the gradients of the carry and the outer values, and fills those of xs."""
    plan, segmented, positions, frames, *tensors = ctx.saved
    graph, operands = plan.graph, dict(zip(positions, tensors))
    starts = {i: operands[i] for i in graph.carry if segmented}
    operands |= {i: ctx.empty(*plan.operands[i].spec) for i in starts}
    moving, fixed = _forward_memory(ctx, plan, operands, {})
    moving |= {plan.y_grads[i].buffer: t for i, t in y_grads.items()}
    for i, t in grads.items():
        (moving if i in graph.xs else fixed)[plan.grads[i].buffer] = t

    def sweep(ctx: Context, length: int, moving: Memory, fixed: Memory) -> None:
        last_first = {port: t.flipped(0) for port, t in moving.items()}
        launch_loop(ctx, plan.backward, length, last_first, {**fixed, plan.frame: None}, True)

    def segment(ctx: Context, length: int, starts: Tensors, moving: Memory, fixed: Memory) -> None:
        for i, start in starts.items():
            ctx.copy(fixed[plan.operands[i].buffer], start)
        moving[plan.frame] = fixed[plan.frame].narrow(0, 0, length)
        launch_loop(ctx, plan.forward, length, moving, fixed)
        sweep(ctx, length, moving, fixed)

    if segmented:
        fixed |= {y.buffer: ctx.empty(*y.spec) for y in plan.ys.values()}  # to be thrown away
        fixed[plan.frame] = ctx.empty((isqrt(count), plan.frame.nbytes), BOOL)
        _by_segment(ctx, segment, count, starts, moving, fixed, last_first=True)
    else:
        sweep(ctx, count, moving if frames is None else {**moving, plan.frame: frames}, fixed)


def _forward_memory(
    ctx: Context, plan: Iteration, operands: Tensors, ys: Tensors
) -> tuple[Memory, Memory]:
    """The tensors that move with the iteration, and those that do not."""
    moving = {plan.ys[i].buffer: t for i, t in ys.items()}
    fixed = {plan.work: ctx.empty((plan.work.nbytes,), BOOL)}
    for i, t in operands.items():
        (moving if i in plan.graph.xs else fixed)[plan.operands[i].buffer] = t
    return moving, fixed


def _by_segment(
    ctx: Context,
    segment: Callable[[Context, int, Tensors, Memory, Memory], None],
    count: int,
    starts: Tensors,
    moving: Memory,
    fixed: Memory,
    last_first: bool = False,
) -> None:
    """Loops over the whole segments, and then over the shorter one that is left, or the other way
    round. `segment` is traced once for each, on one carry of `starts` and a part of `moving`."""
    size = isqrt(count)
    whole, left = divmod(count, size)
    parts = [(0, whole, size), (whole, 1, left)] if left else [(0, whole, size)]
    for first, segments, length in reversed(parts) if last_first else parts:
        stepped: dict[Any, Tensor] = {i: t.narrow(0, first, segments) for i, t in starts.items()}
        for port, t in moving.items():
            t = t.narrow(0, first * size, segments * length)
            shape, strides = (segments, length, *t.shape[1:]), (length * t.strides[0], *t.strides)
            stepped[port] = Tensor(t.buffer, t.offset, shape, strides, t.dtype)
        inner = {
            key: port_like(Spec(t.shape[1:], t.dtype), t.strides[1:]) for key, t in stepped.items()
        }
        inner_fixed = {port: port_like(t, t.strides) for port, t in fixed.items()}
        tracer = Tracer(ctx.engine)
        own = Context(ctx.op, tracer, ctx.saver, Pass())
        own.label = ""  # an error gets the node's name from the loop around this one
        segment(
            own, length, {i: inner[i] for i in starts}, {p: inner[p] for p in moving}, inner_fixed
        )
        launch_loop(
            ctx,
            Body(tracer.instructions, tracer.target),
            segments,
            {inner[key].buffer: t.flipped(0) if last_first else t for key, t in stepped.items()},
            {inner_fixed[port].buffer: t for port, t in fixed.items()},
        )
