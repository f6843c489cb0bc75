"""A hand-written NumPy training loop, timed as it is and then with one `with` line added.

python examples/numpy_loop.py
"""

import time

import numpy as np

from arena import Arena, ArenaExhausted, format_size

LAYERS = 3


class Model:
    """Layers of linear, layer norm and ReLU, fitted by Adam. It knows nothing of arenas."""

    def __init__(self, width: int) -> None:
        rng = np.random.default_rng(0)
        self.params: list[np.ndarray] = []
        for _ in range(LAYERS):
            weight = rng.standard_normal((width, width), np.float32) / width**0.5
            self.params += [weight, np.ones(width, np.float32), np.zeros(width, np.float32)]
        self.means = [np.zeros_like(p) for p in self.params]
        self.variances = [np.zeros_like(p) for p in self.params]
        self.steps = 0

    def train_step(self, x: np.ndarray, target: np.ndarray) -> float:
        saved = []
        for i in range(0, len(self.params), 3):
            weight, gain, bias = self.params[i : i + 3]
            z = x @ weight
            centred = z - z.mean(axis=1, keepdims=True)
            inverse_std = 1 / np.sqrt((centred * centred).mean(axis=1, keepdims=True) + 1e-5)
            normed = centred * inverse_std
            out = np.maximum(normed * gain + bias, 0)
            saved.append((x, weight, gain, normed, inverse_std, out))
            x = out
        error = x - target

        grad = error * (2 / error.size)
        grads: list[np.ndarray] = []
        for x, weight, gain, normed, inverse_std, out in reversed(saved):
            grad = grad * (out > 0)
            d_normed = grad * gain
            d_z = inverse_std * (
                d_normed
                - d_normed.mean(axis=1, keepdims=True)
                - normed * (d_normed * normed).mean(axis=1, keepdims=True)
            )
            grads = [x.T @ d_z, (grad * normed).sum(axis=0), grad.sum(axis=0), *grads]
            grad = d_z @ weight.T
        self.adam(grads)
        return float((error * error).mean())

    def adam(self, grads: list[np.ndarray], lr: float = 1e-3) -> None:
        self.steps += 1
        for param, grad, mean, variance in zip(self.params, grads, self.means, self.variances):
            mean += 0.1 * (grad - mean)
            variance += 0.001 * (grad * grad - variance)
            scale = np.sqrt(variance / (1 - 0.999**self.steps)) + 1e-8
            param -= lr * mean / (1 - 0.9**self.steps) / scale


def make_batch(batch: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(1).standard_normal((batch, width), np.float32)
    return x, np.abs(np.roll(x, 1, axis=1))


def train(batch: int, width: int = 64, steps: int = 20) -> str:
    model, (x, target) = Model(width), make_batch(batch, width)
    start = time.perf_counter()
    losses = [model.train_step(x, target) for _ in range(steps)]
    step_ms = 1000 * (time.perf_counter() - start) / steps
    return f"batch {batch}: loss {losses[0]:.4f} -> {losses[-1]:.4f}, {step_ms:.1f} ms a step"


def main() -> None:
    print("NumPy's allocator ", train(8192))

    a = Arena()
    with a.use():
        print("on an arena       ", train(8192))
    print(f"The arena's peak was {format_size(a.stats().high_water)}.\n")

    capped = Arena("16MiB")
    for batch in (8192, 4096, 2048):
        try:
            with capped.use():
                print("capped at 16 MiB  ", train(batch))
            break
        except ArenaExhausted as error:
            print(f"batch {batch} does not fit: {str(error).splitlines()[0]}")


if __name__ == "__main__":
    main()
