"""The workloads in pinarena: compiled, or through `forward`, `backward` and `step`."""

from collections.abc import Callable, Mapping
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np

from graph import Builder, Graph, Parameter, Value, nn, ops, optim
from steps.workloads import BETAS, EPS, LR, WEIGHT_DECAY, Contender, Workload


def _causal_attention(qkv: Value, heads: int, width: int) -> Value:
    q, k, v = (qkv[..., i * width : (i + 1) * width] for i in range(3))
    return ops.attention(q, k, v, heads, causal=True)


def _lstm(x: Value, layers: list[list[Parameter]]) -> Value:
    width = layers[0][0].shape[1]
    module = nn.LSTM(width, width, len(layers))
    for (name, _), weight in zip(module.named_parameters(), chain(*layers), strict=True):
        setattr(module, name, weight)
    return module(x)[0]


def _derivatives(solution: Callable[[Value], Value], points: Value) -> tuple[Value, ...]:
    u = solution(points)
    slopes = ops.grad(u, points)
    u_x, u_t = slopes[:, 0], slopes[:, 1]
    return u, u_x, u_t, ops.grad(u_x, points)[:, 0]


LAYERS = SimpleNamespace(
    linear=ops.linear,
    relu=ops.relu,
    tanh_gelu=lambda x: ops.gelu(x, approximate="tanh"),
    layer_norm=ops.layer_norm,
    embedding=ops.embedding,
    causal_attention=_causal_attention,
    conv2d=ops.conv2d,
    batch_norm=lambda x, gain, bias: ops.batch_norm(x, None, None, gain, bias),
    channel_means=lambda x: x.mean(axis=(2, 3)),
    cross_entropy=ops.cross_entropy,
    lstm=_lstm,
    tanh=ops.tanh,
    derivatives=_derivatives,
)


def make_graph(
    workload: Workload, weights: Mapping[str, np.ndarray], b: Builder | None = None
) -> Graph:
    b = b or Builder()
    parameters = {name: Parameter(array, name) for name, array in weights.items()}
    x, y = b.input("x"), b.input("y") if workload.trains else None
    return b.build(workload.forward(LAYERS, parameters, x, y))


def make_optimizer(g: Graph) -> optim.AdamW:
    return optim.AdamW(g.parameters(), LR, BETAS, EPS, WEIGHT_DECAY)


def build(
    workload: Workload, weights: Mapping[str, np.ndarray], compiled: bool, **options: Any
) -> Contender:
    return contender_of(make_graph(workload, weights), workload, compiled, **options)


def contender_of(g: Graph, workload: Workload, compiled: bool, **options: Any) -> Contender:
    if not workload.trains:
        forward = g.compile() if compiled else g.forward
        return Contender(lambda x, y: forward(x), np.asarray, np.asarray)
    optimizer = make_optimizer(g)
    if compiled:
        step = g.compile(optimizer, **options)

        def planned(x: Any, y: Any) -> dict[str, int]:
            return {"peak": step.plan.peak_bytes, "lower_bound": step.plan.lower_bound}

        return Contender(step, np.asarray, np.asarray, planned, lambda *it: repr(step.profile(*it)))

    def eager(x: Any, y: Any) -> Any:
        optimizer.zero_grad()
        loss = g.forward(x, y)
        g.backward()
        optimizer.step()
        return loss

    return Contender(eager, np.asarray, np.asarray)
