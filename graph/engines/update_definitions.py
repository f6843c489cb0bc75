"""Definitions of the kernels that belong to no op, for an engine that has only the primitives.

Each gives the primitive launches that do the work of one launch of its kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT64, INT64
from graph.engines.expression import Expression, formula, map_launch
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, running_definition
from graph.engines.modes import ReduceKind
from graph.engines.tensor import Shape, Tensor

Temporary = Callable[[Shape], Tensor]  # allocates a float64 tensor
_SUM = ReduceKind.SUM, 1.0
_sqrt, _where = partial(formula, "sqrt"), partial(formula, "where")


def supported(engine: Engine, launches: Iterable[Launch]) -> list[Launch]:
    """The launches, with each that the engine lacks replaced by its definition. Every temporary is
    allocated before this returns, so running out of memory cannot leave an update half done."""
    return [part for launch in launches for part in _expanded(engine, launch)]


def launch_now(engine: Engine, launch: Launch) -> None:
    """Runs a launch that writes no lasting state, by its definition if need be."""
    for part in _expanded(engine, launch):
        token = running_definition.set(part.definition)
        try:
            engine.launch(part.kernel, part.outs, part.ins, part.params)
        finally:
            running_definition.reset(token)


def _expanded(engine: Engine, launch: Launch) -> Iterator[Launch]:
    kernel, label = launch.kernel, launch.label
    if kernel not in DEFINITIONS or engine.supports(kernel, launch.outs[0].dtype):
        yield launch
        return
    for part in DEFINITIONS[kernel](launch, lambda n: engine.memory.empty(n, FLOAT64, label)):
        yield replace(part, label=label, phase=launch.phase, definition=kernel)


def _view(tensor: Tensor, shape: Shape) -> Tensor:
    view = tensor.view(shape)
    assert view is not None, "these kernels take contiguous tensors"
    return view


def _elements(vector: Tensor) -> list[Tensor]:
    return [_view(vector.narrow(0, i, 1), ()) for i in range(vector.size)]


def _accumulate(launch: Launch, temporary: Temporary) -> Iterator[Launch]:
    for to, source, adds in zip(launch.outs, launch.ins, launch.params):
        if adds:
            yield map_launch(lambda a, b: a + b, to.dtype, [to], [to, source])
        else:
            yield map_launch(lambda a: a, to.dtype, [to], [source])


def _sum_squares(launch: Launch, temporary: Temporary) -> Iterator[Launch]:
    def total(out: Tensor, x: Tensor) -> Launch:
        return Launch("reduce", (_view(out, (1, 1)),), (_view(x, (1, x.size, 1)),), _SUM)

    sums = temporary((len(launch.ins),))
    for x, out in zip(launch.ins, _elements(sums)):
        squares = temporary(x.shape)
        yield map_launch(lambda x: x * x, FLOAT64, [squares], [x])
        yield total(out, squares)
    yield total(launch.outs[0], sums)


def _optimizer(
    update: Callable[..., Iterator[Launch]],
    fields: tuple[str, ...],
    launch: Launch,
    temporary: Temporary,
) -> Iterator[Launch]:
    """What the optimizers share: the gradients' scale, and each parameter's step count."""
    named = KERNELS[launch.kernel].arguments(launch.outs, launch.ins, launch.params)
    squares = named["squares"]
    lr, weight_decay, max_norm, *own = _elements(named["hyper"])
    scale, sign = temporary(()), -1 if named["maximize"] else 1

    def clipping(max_norm: Expression, squares: Expression) -> Expression:
        return sign * formula("minimum", max_norm / (_sqrt(squares) + 1e-6), 1)

    if squares is None:
        yield map_launch(lambda: sign, FLOAT64, [scale], [])
    else:
        yield map_launch(clipping, FLOAT64, [scale], [max_norm, squares])
    zero = temporary(())
    yield map_launch(lambda: 0, FLOAT64, [zero], [])
    columns = [named[name] for name in ("grads", "decays", "steps", *fields)]
    for grad, decays, step, *state in zip(*columns):
        yield map_launch(lambda step: step + 1, INT64, [step], [step])
        decay = weight_decay if decays else zero
        yield from update(temporary, state, _view(step, ()), grad, scale, lr, decay, own)


def _adamw_factors(step: Any, lr: Any, decay: Any, beta1: Any, beta2: Any) -> tuple[Any, ...]:
    unbias = 1 / _sqrt(1 - formula("power", beta2, step))
    return 1 - lr * decay, lr / (1 - formula("power", beta1, step)), unbias


def _adamw_moments(
    m: Any, v: Any, g: Any, scale: Any, rest1: Any, beta2: Any, rest2: Any
) -> tuple[Any, ...]:
    g = g * scale
    return m + (g - m) * rest1, beta2 * v + rest2 * g * g


def _adamw_step(p: Any, m: Any, v: Any, shrink: Any, size: Any, unbias: Any, eps: Any) -> Any:
    return p * shrink - size * (m / (_sqrt(v) * unbias + eps))


def _adamw(
    temporary: Temporary, state: list[Tensor], step: Tensor, g: Tensor, scale: Tensor, *hyper: Any
) -> Iterator[Launch]:
    (p, m, v, largest), (lr, decay, (beta1, beta2, eps)) = state, hyper
    # These are worked out in float64, since 1 - beta would lose most of its digits in float32.
    rest1, rest2, *factors = [temporary(()) for _ in range(5)]
    yield map_launch(lambda a, b: (1 - a, 1 - b), FLOAT64, [rest1, rest2], [beta1, beta2])
    yield map_launch(_adamw_factors, FLOAT64, factors, [step, lr, decay, beta1, beta2])
    yield map_launch(_adamw_moments, p.dtype, [m, v], [m, v, g, scale, rest1, beta2, rest2])
    if largest is not None:  # AMSGrad
        yield map_launch(partial(formula, "maximum"), p.dtype, [largest], [largest, v])
        v = largest
    yield map_launch(_adamw_step, p.dtype, [p], [p, m, v, *factors, eps])


def _decayed(p: Any, g: Any, scale: Any, decay: Any) -> Expression:
    g = g * scale
    return _where(decay, g + decay * p, g)


def _sgd_velocity(buffer: Any, momentum: Any, undamped: Any, step: Any, *gradient: Any) -> Any:
    g = _decayed(*gradient)
    return _where(formula("equal", step, 1), g, momentum * buffer + undamped * g)


def _sgd_step(buffer: Any, momentum: Any, nesterov: Any, lr: Any, p: Any, *gradient: Any) -> Any:
    return p - lr * _where(nesterov, _decayed(p, *gradient) + momentum * buffer, buffer)


def _sgd(
    temporary: Temporary, state: list[Any], step: Tensor, g: Tensor, scale: Tensor, *hyper: Any
) -> Iterator[Launch]:
    (p, buffer), (lr, decay, (momentum, dampening, nesterov)) = state, hyper
    gradient = p, g, scale, decay
    if buffer is None:
        ins = lr, *gradient
        yield map_launch(lambda lr, p, *rest: p - lr * _decayed(p, *rest), p.dtype, [p], ins)
        return
    undamped = temporary(())
    yield map_launch(lambda dampening: 1 - dampening, FLOAT64, [undamped], [dampening])
    yield map_launch(
        _sgd_velocity, p.dtype, [buffer], [buffer, momentum, undamped, step, *gradient]
    )
    yield map_launch(_sgd_step, p.dtype, [p], [buffer, momentum, nesterov, lr, *gradient])


DEFINITIONS: dict[str, Callable[[Launch, Temporary], Iterator[Launch]]] = {
    "accumulate": _accumulate,
    "sum_squares": _sum_squares,
    "adamw": partial(_optimizer, _adamw, ("parameters", "m", "v", "max_v")),
    "sgd": partial(_optimizer, _sgd, ("parameters", "buffers")),
}
