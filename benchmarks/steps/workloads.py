"""The workloads: a model, the batches that it is given, and how it is called."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from steps.models import Batch, Classifier, Gpt, Lstm, Mlp, Model, Pinn, ResNet, Weights

LR, BETAS, EPS, WEIGHT_DECAY = 1e-3, (0.9, 0.999), 1e-8, 1e-2
FIRST_RELEASE = "f9ced0e"


@dataclass(frozen=True)
class Workload:
    model: Model
    compiled_target: float | None = None
    """The speed-up to reach over the best peer; for a rollout, over PyTorch eager."""
    eager_target: float | None = None
    """The speed-up for `forward` and `backward` to reach over PyTorch eager."""
    release_target: float | None = None
    """The speed-up for a compiled step to reach over that of `FIRST_RELEASE`."""
    trains: bool = True
    """Otherwise it is a rollout: forward only, with each result read before the next call."""
    tolerance: float = 1e-3
    """How far, relatively, two frameworks' losses may differ over the first steps."""
    needs: str = "ops"
    """A name in `graph`. An older commit that lacks it sits the workload out."""

    def weights(self) -> dict[str, np.ndarray]:
        rng, weights = np.random.default_rng(0), {}
        for name, shape in self.model.shapes().items():
            weights[name] = values = rng.standard_normal(shape, np.float32)
            values *= 0.02 if len(shape) == 1 else 0.5 / prod(shape[1:]) ** 0.5
            values += name.endswith("gain")
        return weights

    def weight_bytes(self) -> int:
        return 4 * sum(map(prod, self.model.shapes().values()))

    def batches(self) -> list[Batch]:
        return self.model.batches(np.random.default_rng(1))

    def forward(self, f: Any, w: Weights, x: Any, y: Any) -> Any:
        """The loss, or a rollout's logits."""
        if self.trains:
            return self.model.loss(f, w, x, y)
        return cast(Classifier, self.model).logits(f, w, x)

    def stream(self, put: Callable[[np.ndarray], Any]) -> Iterator[tuple[Any, Any]]:
        """The batches of the timed steps, as a framework's own arrays."""
        return cycle([(put(x), put(y)) for x, y in self.batches()])

    def warm_up_steps(self) -> int:
        """The steps that come before any is timed, so that caches of shapes have settled."""
        return 0

    def most_steps(self) -> int | None:
        """The length of the stream, if it ends."""
        return None


def _shapes_up_to(size: int, axes: int) -> list[tuple[int, ...]]:
    if axes == 0:
        return [()]
    return [(n, *rest) for n in range(1, size + 1) for rest in _shapes_up_to(size // n, axes - 1)]


@dataclass(frozen=True)
class ChangingShapes(Workload):
    """An MLP whose batch has another shape on every call.

    The rows lie along four leading axes. That gives thousands of shapes which are all small, so the
    cost of meeting a shape is not hidden behind arithmetic.
    """

    distinct: int | None = None
    """How many shapes it draws from. With None, no shape ever comes twice."""

    def shapes(self) -> list[tuple[int, ...]]:
        rows = cast(Mlp, self.model).batch
        shapes = _shapes_up_to(rows, 4)
        order = np.random.default_rng(2).permutation(len(shapes))
        return [shapes[i] for i in order[: self.distinct]]

    def stream(self, put: Callable[[np.ndarray], Any]) -> Iterator[tuple[Any, Any]]:
        shapes, rng = self.shapes(), np.random.default_rng(3)
        drawn = iter(lambda: shapes[rng.integers(len(shapes))], None) if self.distinct else shapes
        for shape, (x, y) in zip(drawn, cycle(self.batches())):
            rows = prod(shape)
            yield put(x[:rows].reshape(*shape, -1)), put(y[:rows].reshape(shape))

    def warm_up_steps(self) -> int:
        return 5 * (self.distinct or 0)

    def most_steps(self) -> int | None:
        return None if self.distinct else len(self.shapes())


WORKLOADS = {
    "mlp-small": Workload(Mlp(32, (64, 64, 64, 10)), 4.5, 5, 1.25),
    "mlp-mnist": Workload(Mlp(128, (784, 512, 256, 10)), 1.5, 1.35, 1.1),
    "mlp-odd": Workload(Mlp(77, (301, 203, 99, 13))),
    "gpt-tiny": Workload(Gpt(8, 32, 64, 2, 4, 256), 3.5, 2.5, 1.2),
    "gpt-mid": Workload(Gpt(8, 128, 256, 4, 4, 1024), 1.45, 1.35, 1.08),
    "gpt-odd": Workload(Gpt(5, 45, 105, 2, 3, 331)),
    # Training it amplifies rounding: each framework's float32 losses stray 3e-3 to 5e-3 from the
    # float64 ones, on which pinarena and PyTorch agree to 2e-14.
    "resnet-20": Workload(ResNet(64, 32, (16, 32, 64), 3, 10), 1.7, None, 1.35, tolerance=1e-2),
    # Its loss falls slowly, so only a tighter tolerance tells a step from none.
    "lstm": Workload(Lstm(32, 50, 64, 2, 10), 2, tolerance=1e-4, needs="nn.LSTM"),
    "pinn": Workload(Pinn(1024, 256, (2, 32, 32, 32, 32, 1)), 2, needs="ops.grad"),
    "rollout": Workload(Mlp(1, (64, 64, 64, 10)), 5, 1.5, trains=False),
    "new-shapes": ChangingShapes(Mlp(128, (64, 64, 64, 10))),
    "300-shapes": ChangingShapes(Mlp(128, (64, 64, 64, 10)), distinct=300),
}


class Contender(NamedTuple):
    """A workload in one framework, as its module's `build` gives it."""

    step: Callable[[Any, Any], Any]
    """Takes inputs and targets, and gives the loss, or a rollout's logits. It need not wait."""
    put: Callable[[np.ndarray], Any]
    """Makes an array the framework's own. This is not timed."""
    read: Callable[[Any], np.ndarray]
    """Waits for a step's result."""
    memory: Callable[[Any, Any], dict[str, int]] = lambda x, y: {}
    """The framework's own account of a step's activations, gradients and scratch."""
    profile: Callable[[Any, Any], str] = lambda x, y: ""
    """The times of a step's kernels, as a table."""
