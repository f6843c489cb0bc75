"""The models, written once. Each framework gives them its own layers, as `f`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

Shapes = dict[str, tuple[int, ...]]
Weights = Mapping[str, Any]
Batch = tuple[np.ndarray, np.ndarray]


class Model(ABC):
    @abstractmethod
    def shapes(self) -> Shapes: ...

    @abstractmethod
    def batches(self, rng: np.random.Generator) -> list[Batch]: ...

    @abstractmethod
    def loss(self, f: Any, w: Weights, x: Any, y: Any) -> Any: ...

    @abstractmethod
    def flops(self) -> float:
        """Those of a training step's matrix products, with none counted that it could skip."""


class Classifier(Model):
    classes: int

    @abstractmethod
    def inputs(self, rng: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def target_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def logits(self, f: Any, w: Weights, x: Any) -> Any: ...

    def batches(self, rng: np.random.Generator) -> list[Batch]:
        """Few inputs, each with many random targets. No model can fit them, so that gradients keep
        an ordinary size however many steps a framework is given."""
        inputs = [self.inputs(rng) for _ in range(4)]
        return [(x, rng.integers(self.classes, size=self.target_shape())) for x in inputs * 8]

    def loss(self, f: Any, w: Weights, x: Any, y: Any) -> Any:
        return f.cross_entropy(self.logits(f, w, x), y)


def _linear_shapes(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _norm_shapes(name: str, width: int) -> Shapes:
    return {f"{name}.gain": (width,), f"{name}.bias": (width,)}


def _linear(f: Any, w: Weights, name: str, x: Any) -> Any:
    return f.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])


def _norm(f: Any, w: Weights, name: str, x: Any) -> Any:
    return f.layer_norm(x, w[f"{name}.gain"], w[f"{name}.bias"])


@dataclass(frozen=True)
class Mlp(Classifier):
    batch: int
    widths: tuple[int, ...]

    @property
    def classes(self) -> int:  # type: ignore[override]
        return self.widths[-1]

    def shapes(self) -> Shapes:
        shapes: Shapes = {}
        for i, sizes in enumerate(pairwise(self.widths)):
            shapes |= _linear_shapes(str(i), *sizes)
        return shapes

    def inputs(self, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((self.batch, self.widths[0]), np.float32)

    def target_shape(self) -> tuple[int, ...]:
        return (self.batch,)

    def logits(self, f: Any, w: Weights, x: Any) -> Any:
        for i in range(len(self.widths) - 1):
            x = _linear(f, w, str(i), f.relu(x) if i else x)
        return x

    def flops(self) -> float:
        first, *rest = map(prod, pairwise(self.widths))
        return 2 * self.batch * (2 * first + 3 * sum(rest))  # the input needs no gradient


@dataclass(frozen=True)
class Gpt(Classifier):
    """Pre-norm, with learned positions, a 4x tanh-GELU MLP and an untied head."""

    batch: int
    time: int
    width: int
    layers: int
    heads: int
    classes: int

    def shapes(self) -> Shapes:
        width = self.width
        shapes: Shapes = {"tokens": (self.classes, width), "positions": (self.time, width)}
        for i in range(self.layers):
            shapes |= _norm_shapes(f"{i}.norm1", width)
            shapes |= _linear_shapes(f"{i}.qkv", width, 3 * width)
            shapes |= _linear_shapes(f"{i}.out", width, width)
            shapes |= _norm_shapes(f"{i}.norm2", width)
            shapes |= _linear_shapes(f"{i}.up", width, 4 * width)
            shapes |= _linear_shapes(f"{i}.down", 4 * width, width)
        return shapes | _norm_shapes("norm", width) | _linear_shapes("head", width, self.classes)

    def inputs(self, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(self.classes, size=self.target_shape())

    def target_shape(self) -> tuple[int, ...]:
        return self.batch, self.time

    def logits(self, f: Any, w: Weights, x: Any) -> Any:
        x = f.embedding(x, w["tokens"]) + w["positions"][: x.shape[1]]
        for i in range(self.layers):
            x = x + self.attention(f, w, i, x)
            x = x + self.mlp(f, w, i, x)
        return _linear(f, w, "head", _norm(f, w, "norm", x))

    def attention(self, f: Any, w: Weights, i: int, x: Any) -> Any:
        qkv = _linear(f, w, f"{i}.qkv", _norm(f, w, f"{i}.norm1", x))
        return _linear(f, w, f"{i}.out", f.causal_attention(qkv, self.heads, self.width))

    def mlp(self, f: Any, w: Weights, i: int, x: Any) -> Any:
        hidden = f.tanh_gelu(_linear(f, w, f"{i}.up", _norm(f, w, f"{i}.norm2", x)))
        return _linear(f, w, f"{i}.down", hidden)

    def flops(self) -> float:
        per_layer = 12 * self.width**2 + self.time * self.width  # attention at its causal half
        return 6 * self.batch * self.time * (self.layers * per_layer + self.width * self.classes)


class Conv(NamedTuple):
    """A convolution, and the batch norm that follows it."""

    name: str
    ins: int
    outs: int
    size: int
    stride: int

    def shapes(self) -> Shapes:
        kernel = self.outs, self.ins, self.size, self.size
        return {f"{self.name}.kernel": kernel} | _norm_shapes(self.name, self.outs)

    def __call__(self, f: Any, w: Weights, x: Any) -> Any:
        x = f.conv2d(x, w[f"{self.name}.kernel"], stride=self.stride, padding=self.size // 2)
        return f.batch_norm(x, w[f"{self.name}.gain"], w[f"{self.name}.bias"])


@dataclass(frozen=True)
class ResNet(Classifier):
    """Stages of `depth` basic blocks, for square colour images. Each stage but the first halves
    them. Batch norm keeps no running statistics."""

    batch: int
    side: int
    widths: tuple[int, ...]
    depth: int
    classes: int

    def _stem(self) -> Conv:
        return Conv("stem", 3, self.widths[0], 3, 1)

    def _blocks(self) -> Iterator[list[Conv]]:
        """Two convolutions, and one for the shortcut if the shape changes."""
        widths = [width for width in self.widths for _ in range(self.depth)]
        for i, (ins, outs) in enumerate(pairwise([widths[0], *widths])):
            stride = 1 if ins == outs else 2
            block = [
                Conv(f"{i}.first", ins, outs, 3, stride),
                Conv(f"{i}.second", outs, outs, 3, 1),
            ]
            yield block if stride == 1 else [*block, Conv(f"{i}.shortcut", ins, outs, 1, stride)]

    def shapes(self) -> Shapes:
        shapes = self._stem().shapes()
        for conv in chain(*self._blocks()):
            shapes |= conv.shapes()
        return shapes | _linear_shapes("head", self.widths[-1], self.classes)

    def inputs(self, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((self.batch, 3, self.side, self.side), np.float32)

    def target_shape(self) -> tuple[int, ...]:
        return (self.batch,)

    def logits(self, f: Any, w: Weights, x: Any) -> Any:
        x = f.relu(self._stem()(f, w, x))
        for first, second, *shortcut in self._blocks():
            y = second(f, w, f.relu(first(f, w, x)))
            x = f.relu(y + (shortcut[0](f, w, x) if shortcut else x))
        return _linear(f, w, "head", f.channel_means(x))

    def flops(self) -> float:
        side = self.side
        total = 2 * 27 * self.widths[0] * side**2  # the input needs no gradient
        for block in self._blocks():
            side //= block[0].stride
            total += 3 * sum(conv.ins * conv.outs * (conv.size * side) ** 2 for conv in block)
        return 2 * self.batch * (total + 3 * self.widths[-1] * self.classes)


@dataclass(frozen=True)
class Lstm(Classifier):
    """Stacked LSTM layers over (time, batch, width), with a head that labels every step."""

    batch: int
    time: int
    width: int
    layers: int
    classes: int

    def shapes(self) -> Shapes:
        shapes: Shapes = {}
        for i, source in product(range(self.layers), ("ih", "hh")):
            shapes |= _linear_shapes(f"{i}.{source}", self.width, 4 * self.width)
        return shapes | _linear_shapes("head", self.width, self.classes)

    def inputs(self, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((self.time, self.batch, self.width), np.float32)

    def target_shape(self) -> tuple[int, ...]:
        return self.time, self.batch

    def logits(self, f: Any, w: Weights, x: Any) -> Any:
        order = "ih.weight", "hh.weight", "ih.bias", "hh.bias"
        layers = [[w[f"{i}.{name}"] for name in order] for i in range(self.layers)]
        return _linear(f, w, "head", f.lstm(x, layers))

    def flops(self) -> float:
        products = 6 * self.layers - 1  # the input needs no gradient
        per_row = products * 4 * self.width**2 + 3 * self.width * self.classes
        return 2 * self.batch * self.time * per_row


@dataclass(frozen=True)
class Pinn(Model):
    """The network and the loss of examples/burgers_pinn.py. A batch has rows of (x, t) inside the
    domain, and rows of (x, t, u) on its boundary."""

    interior: int
    boundary: int
    widths: tuple[int, ...]

    def shapes(self) -> Shapes:
        return Mlp(self.interior, self.widths).shapes()

    def batches(self, rng: np.random.Generator) -> list[Batch]:
        def draw() -> Batch:
            interior = rng.uniform((-1, 0), 1, (self.interior, 2))
            x, t = rng.uniform((-1, 0), 1, (self.boundary // 2, 2)).T
            boundary = np.hstack([(x, 0 * t, -np.sin(np.pi * x)), (np.sign(x), t, 0 * t)]).T
            return interior.astype("float32"), boundary.astype("float32", order="C")

        return [draw() for _ in range(32)]

    def loss(self, f: Any, w: Weights, x: Any, y: Any) -> Any:
        def solution(points: Any) -> Any:
            for i in range(len(self.widths) - 1):
                points = _linear(f, w, str(i), f.tanh(points) if i else points)
            return points[:, 0]

        u, u_x, u_t, u_xx = f.derivatives(solution, x)
        residual = u_t + u * u_x - 0.01 / np.pi * u_xx
        return (residual**2).mean() + ((solution(y[:, :2]) - y[:, 2]) ** 2).mean()

    def flops(self) -> float:
        # Each of u and its three derivatives takes one pass through the layers after the first.
        _, *rest = map(prod, pairwise(self.widths))
        return 6 * (4 * self.interior + self.boundary) * sum(rest)
