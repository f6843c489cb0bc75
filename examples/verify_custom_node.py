"""Checks a new custom node with all five harnesses.

The node is the snake activation, x + sin(alpha * x)^2 / alpha, with one alpha for each column. Its
first draft has a fault that four of the harnesses cannot see. The oracle needs PyTorch.

    python examples/verify_custom_node.py
    cd examples && python -m graph.verify parity --op verify_custom_node:snake
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from graph import Node, verify


class Draft(Node):
    def forward(self, x: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        # The fault: a field holds the array, but nothing pins its bytes.
        self.phase = np.multiply(x, alpha, out=self.empty(x.shape, x.dtype))
        return x + np.sin(self.phase) ** 2 / alpha

    def backward(self, grad: np.ndarray, x: np.ndarray, alpha: np.ndarray) -> tuple[Any, Any]:
        return gradients(grad, self.phase, alpha)


class Snake(Node):
    def forward(self, x: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        phase = np.multiply(x, alpha, out=self.empty(x.shape, x.dtype))
        self.save_for_backward(phase)
        return x + np.sin(phase) ** 2 / alpha

    def backward(self, grad: np.ndarray, x: np.ndarray, alpha: np.ndarray) -> tuple[Any, Any]:
        (phase,) = self.saved
        return gradients(grad, phase, alpha)


def gradients(grad: np.ndarray, phase: np.ndarray, alpha: np.ndarray) -> tuple[Any, Any]:
    wave = np.sin(2 * phase)
    by_alpha = grad * (phase * wave - np.sin(phase) ** 2) / alpha**2
    return grad * (1 + wave), by_alpha.sum(axis=tuple(range(grad.ndim - 1)))


def samples(rng: np.random.Generator) -> Iterator[verify.Sample]:
    for shape in ((5, 19), (2, 3, 7), (0, 3)):
        yield verify.Sample(rng.normal(size=shape), rng.uniform(0.5, 1.5, shape[-1]))


def twin(torch: Any, x: Any, alpha: Any) -> Any:
    return x + torch.sin(alpha * x) ** 2 / alpha


# "accumulating", because alpha's gradient is a sum over the rows.
draft = verify.subject(Draft, samples, twin, tolerance="accumulating")
snake = verify.subject(Snake, samples, twin, tolerance="accumulating")

HARNESSES = verify.gradcheck, verify.oracle, verify.parity, verify.ulp, verify.invariance


def main() -> int:
    for record in (draft, snake):
        print(record.name)
        outcomes = {harness.__name__: harness(record) for harness in HARNESSES}
        for name, outcome in outcomes.items():
            print(f"  {name:<11}{'green' if outcome else 'RED'}")
            for line in str(outcome).splitlines():
                if line.startswith("FAIL"):
                    print(f"    {line}")
    return 0 if all(outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
