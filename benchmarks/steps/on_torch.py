"""The workloads in PyTorch, with fused attention and fused AdamW, and no module overhead."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, chain
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch._dynamo  # optimizers import it on first use, which would count as their first step
from torch.nn import functional

from graph import get_num_threads
from steps.models import Lstm
from steps.workloads import BETAS, EPS, LR, WEIGHT_DECAY, Contender, Workload

torch.set_num_threads(get_num_threads())
_modes = ExitStack()  # entered once for the process, so that no call pays for them


def _causal_attention(qkv: Any, heads: int, width: int) -> Any:
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in qkv.split(width, dim=2))
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return out.transpose(1, 2).flatten(2)


@torch.compiler.disable
def _lstm(x: Any, layers: list[list[Any]]) -> Any:
    """The call that `torch.nn.LSTM` makes, which runs oneDNN's fused layers. `torch.compile` leaves
    that module to eager mode too, and fails if it is made to trace it."""
    state = x.new_zeros(len(layers), *x.shape[1:])
    options = {"dropout": 0.0, "train": True, "bidirectional": False, "batch_first": False}
    return torch.lstm(x, (state, state), [*chain(*layers)], True, len(layers), **options)[0]


def _derivatives(solution: Callable[[Any], Any], points: Any) -> tuple[Any, ...]:
    """By autograd, or through the slower `torch.func` for the compiler, which has no double
    backward."""
    if not torch.compiler.is_compiling():
        points = points.detach().requires_grad_()
        u = solution(points)
        u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
        return u, u_x, u_t, torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]

    def total(points: Any) -> Any:
        u = solution(points)
        return u.sum(), u

    def total_slope(points: Any) -> Any:
        slopes, u = torch.func.grad(total, has_aux=True)(points)
        return slopes[:, 0].sum(), (u, *slopes.unbind(1))

    curvatures, lower_orders = torch.func.grad(total_slope, has_aux=True)(points)
    return *lower_orders, curvatures[:, 0]


LAYERS = SimpleNamespace(
    linear=functional.linear,
    relu=torch.relu,
    tanh_gelu=partial(functional.gelu, approximate="tanh"),
    layer_norm=lambda x, gain, bias: functional.layer_norm(x, gain.shape, gain, bias),
    embedding=functional.embedding,
    causal_attention=_causal_attention,
    conv2d=functional.conv2d,
    batch_norm=lambda x, gain, bias: functional.batch_norm(x, None, None, gain, bias, True),
    channel_means=lambda x: functional.adaptive_avg_pool2d(x, 1).flatten(1),
    cross_entropy=lambda logits, y: functional.cross_entropy(logits.flatten(0, -2), y.flatten()),
    lstm=_lstm,
    tanh=torch.tanh,
    derivatives=_derivatives,
)


def put(array: np.ndarray) -> Any:
    """Images and their kernels have the channels last, which is faster."""
    if array.dtype.name == "bfloat16":
        return put(array.view(np.int16)).view(torch.bfloat16)
    tensor = torch.from_numpy(array)
    return tensor.contiguous(memory_format=torch.channels_last) if array.ndim == 4 else tensor


def profiled_peak(run: Callable[[], object]) -> int:
    """The most bytes that were allocated at once during `run`, over those at its start."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def forward_of(workload: Workload, w: Mapping[str, Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: workload.forward(LAYERS, w, x, y)


def read(result: Any) -> np.ndarray:
    return result.detach().float().numpy()


def build(workload: Workload, weights: Mapping[str, np.ndarray], compiled: bool) -> Contender:
    w = {name: put(x).clone().requires_grad_(workload.trains) for name, x in weights.items()}
    forward = forward_of(workload, w)
    whole = not isinstance(workload.model, Lstm)
    run = torch.compile(forward, fullgraph=whole, dynamic=False) if compiled else forward
    if not workload.trains:
        _modes.enter_context(torch.inference_mode())
        return Contender(run, put, read)
    optimizer = torch.optim.AdamW(w.values(), LR, BETAS, EPS, WEIGHT_DECAY, fused=True)

    def step(x: Any, y: Any) -> Any:
        optimizer.zero_grad()
        loss = run(x, y)
        loss.backward()
        optimizer.step()
        return loss

    def profiled(x: Any, y: Any) -> dict[str, int]:
        optimizer.zero_grad()
        return {"peak": profiled_peak(lambda: step(x, y))}

    contender = Contender(step, put, read)
    return contender if compiled else contender._replace(memory=profiled)
