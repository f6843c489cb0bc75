"""The ways to run a graph that must all give the same bits."""

from functools import partial

from arena import Arena
from graph import Builder

from .models import builder
from .primitives import PrimitiveEngine
from .replays import walking

WAYS = "walked", "replayed", "compiled", "checked", "parallel", "numpy", "primitive"


def builder_for(way):
    if way == "checked":
        return Builder(Arena(), check=True)
    return builder({"numpy": "numpy", "primitive": PrimitiveEngine}.get(way, "native"))


def forward_of(g, way):
    """Uncompiled calls are replayed from the second on, unless they are walked."""
    if way == "compiled":
        return g.compile()
    return partial((walking(g) if way == "walked" else g).forward, parallel=way == "parallel")


def step_of(g, opt, way):
    if way == "compiled":
        return g.compile(opt)
    forward = forward_of(g, way)

    def step(*args, **inputs):
        opt.zero_grad()
        outputs = forward(*args, **inputs)
        g.backward()
        opt.step()
        return outputs

    return step
