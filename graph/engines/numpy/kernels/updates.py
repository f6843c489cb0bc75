"""Gradient accumulation and the optimizers."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy import ndarray as Array

from graph.engines.dtypes import FLOAT32, bfloat16

Arrays = Sequence[Array]


def accumulate(targets: Arrays, sources: Arrays, adds: Sequence[bool]) -> None:
    for target, source, add in zip(targets, sources, adds):
        target[...] = target + source if add else source


def sum_squares(total: Array, tensors: Arrays) -> None:
    total[...] = sum(np.square(x, dtype=np.float64).sum() for x in tensors)


def _scaled(grads: Arrays, max_norm: float, squares: Array | None, maximize: bool) -> list[Array]:
    scale = 1.0 if squares is None else float(np.minimum(max_norm / (np.sqrt(squares) + 1e-6), 1))
    return [g * (-scale if maximize else scale) for g in grads]


def _through_masters(parameters: Arrays, masters: Sequence[Array | None]) -> Iterator[Array]:
    """The arrays to update in place. A parameter takes its master's values once that is done."""
    for p, master in zip(parameters, masters):
        if master is None:
            yield p
        else:
            np.copyto(master, p, where=master.astype(FLOAT32).astype(bfloat16()) != p)
            yield master
            p[...] = master


def adamw(
    parameters: Arrays,
    masters: Sequence[Array | None],
    m: Arrays,
    v: Arrays,
    max_v: Sequence[Array | None],
    steps: Arrays,
    grads: Arrays,
    hyper: Array,
    squares: Array | None,
    maximize: bool,
    coupled: bool,
    decays: Sequence[bool],
) -> None:
    lr, weight_decay, max_norm, beta1, beta2, eps = hyper.tolist()
    grads = _scaled(grads, max_norm, squares, maximize)
    for p, first, second, largest, step, g, decay in zip(
        _through_masters(parameters, masters), m, v, max_v, steps, grads, decays
    ):
        step += 1
        if decay and weight_decay and coupled:
            g = g + weight_decay * p
        elif decay:
            p *= 1 - lr * weight_decay
        first += (g - first) * (1 - beta1)
        second[...] = beta2 * second + (1 - beta2) * g * g
        if largest is not None:
            second = np.maximum(largest, second, out=largest)
        denominator = np.sqrt(second) / (1 - beta2 ** step.item()) ** 0.5 + eps
        p -= lr / (1 - beta1 ** step.item()) * (first / denominator)


def sgd(
    parameters: Arrays,
    masters: Sequence[Array | None],
    buffers: Sequence[Array | None],
    steps: Arrays,
    grads: Arrays,
    hyper: Array,
    squares: Array | None,
    maximize: bool,
    decays: Sequence[bool],
) -> None:
    lr, weight_decay, max_norm, momentum, dampening, nesterov = hyper.tolist()
    grads = _scaled(grads, max_norm, squares, maximize)
    for p, buffer, step, g, decay in zip(
        _through_masters(parameters, masters), buffers, steps, grads, decays
    ):
        step += 1
        if decay and weight_decay:
            g = g + weight_decay * p
        if buffer is not None:
            buffer[...] = g if step.item() == 1 else momentum * buffer + (1 - dampening) * g
            g = g + momentum * buffer if nesterov else buffer
        p -= lr * g


KERNELS = [accumulate, sum_squares, adamw, sgd]
