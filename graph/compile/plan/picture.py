"""A plan as a timeline, with one tick for each launch and a last one for the outputs."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby, pairwise

from arena.diagnostics.history import BlockState, Ending, Rectangle, Span
from arena.diagnostics.sites import Origin
from arena.diagnostics.timeline import Timeline
from graph.compile.ir import Buffer, Trace, touched
from graph.engines.launch import Phase


def timeline_of(trace: Trace, offsets: Mapping[Buffer, int]) -> Timeline:
    code = trace.instructions
    spans, start = [], 0
    for phase, run in groupby(code, lambda it: it.phase):
        spans.append(Span(phase.value, start, start + len(list(run))))
        start = spans[-1].stop
    backward = next((span.start for span in spans if span.name == Phase.BACKWARD.value), 0)
    forward_uses = {buffer: at for at, it in enumerate(code[:backward]) for buffer in touched(it)}

    numbers: dict[str | None, int] = {None: 0}
    rectangles = []
    for block, (buffer, (first, last)) in enumerate(trace.lifetimes().items()):
        # A buffer counts as saved from the launch after its last use in forward.
        cuts = [first, last + 1]
        if first < backward <= last < len(code):
            cuts.insert(1, forward_uses.get(buffer, first) + 1)
        name = numbers.setdefault(buffer.label, len(numbers))
        for start, stop in pairwise(cuts):
            saved = start != first
            rectangles.append(
                Rectangle(
                    block,
                    start,
                    stop,
                    offsets[buffer],
                    buffer.footprint,
                    state=BlockState.PINNED if saved else BlockState.LIVE,
                    name=name,
                    pinner=0,
                    pins=0,
                    ending=Ending.FREED if stop > last else Ending.CHANGED,
                )
            )
    return Timeline(
        title="Compiled plan",
        ticks=len(code) + 1,
        rectangles=rectangles,
        names={number: Origin(label, module=label) for label, number in numbers.items()},
        states=("live", "saved for backward"),
        tick_names=[f"{it.kernel} for {it.label}{', again' * it.repeat}" for it in code],
        spans=spans,
        threads=["launches"],
        facts={"launches": f"{len(code):,}", "recomputed": f"{sum(it.repeat for it in code):,}"},
    )
