"""Gradient accumulation and the optimizers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Arrays = Sequence[Any]  # NumPy arrays, and None for an operand that was left out


def accumulate(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    for to, source, adds in zip(outs, ins, params):
        to[...] = to + source if adds else source


def sum_squares(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    outs[0][...] = sum(np.square(x, dtype=np.float64).sum() for x in ins)


def _gradients(ins: Arrays, maximize: int) -> list[np.ndarray]:
    *grads, hyper, squares = ins
    scale = 1.0 if squares is None else float(np.minimum(hyper[2] / (np.sqrt(squares) + 1e-6), 1))
    return [g * (-scale if maximize else scale) for g in grads]


def adamw(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    lr, weight_decay, _, beta1, beta2, eps = ins[-2].tolist()
    for i, (g, decays) in enumerate(zip(_gradients(ins, params[0]), params[1:])):
        p, m, v, most, step = outs[5 * i : 5 * i + 5]
        step += 1
        if decays:
            p *= 1 - lr * weight_decay
        m += (g - m) * (1 - beta1)
        v[...] = beta2 * v + (1 - beta2) * g * g
        if most is not None:
            v = np.maximum(most, v, out=most)
        denominator = np.sqrt(v) / (1 - beta2 ** step.item()) ** 0.5 + eps
        p -= lr / (1 - beta1 ** step.item()) * (m / denominator)


def sgd(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    lr, weight_decay, _, momentum, dampening, nesterov = ins[-2].tolist()
    for i, (g, decays) in enumerate(zip(_gradients(ins, params[0]), params[1:])):
        p, buffer, step = outs[3 * i : 3 * i + 3]
        step += 1
        if decays and weight_decay:
            g = g + weight_decay * p
        if buffer is not None:
            buffer[...] = g if step.item() == 1 else momentum * buffer + (1 - dampening) * g
            g = g + momentum * buffer if nesterov else buffer
        p -= lr * g


KERNELS = {"accumulate": accumulate, "sum_squares": sum_squares, "adamw": adamw, "sgd": sgd}
