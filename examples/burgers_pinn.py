"""Solves Burgers' equation with a physics-informed network, and plots it beside the exact solution.

    u_t + u u_x = nu u_xx,    u(x, 0) = -sin(pi x),    u(-1, t) = u(1, t) = 0,    0 <= t <= 1

The network sees no values of the solution. Its loss is the equation's residual, which `ops.grad`
gives, and its error on the initial and boundary conditions.
"""

from __future__ import annotations

import argparse
import math
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from graph import Builder, Value, nn, ops, optim

VISCOSITY = 0.01 / math.pi
WIDTHS = 2, 32, 32, 32, 32, 1
INTERIOR_POINTS, BOUNDARY_POINTS, PEAK_LR = 1024, 256, 5e-3


class Solution(nn.Module):
    """Takes points (n, 2) of x and t, and gives u (n,)."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(*sizes) for sizes in pairwise(WIDTHS)])

    def forward(self, points: Value) -> Value:
        hidden = self.layers[0](points)
        for layer in self.layers[1:]:
            hidden = layer(ops.tanh(hidden))
        return hidden[:, 0]


def loss_of(model: Solution, interior: Value, boundary: Value) -> Value:
    """`interior` has rows of (x, t), and `boundary` rows of (x, t, u)."""
    u = model(interior)
    # Each u depends on its own point alone, so the gradient of their sum holds every slope.
    slopes = ops.grad(u, interior)
    u_x, u_t = slopes[:, 0], slopes[:, 1]
    u_xx = ops.grad(u_x, interior)[:, 0]
    residual = u_t + u * u_x - VISCOSITY * u_xx
    return (residual**2).mean() + ((model(boundary[:, :2]) - boundary[:, 2]) ** 2).mean()


def draw_points(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """New ones for each step. Half of those on the boundary are at t = 0, and half on the walls."""
    interior = rng.uniform((-1, 0), 1, (INTERIOR_POINTS, 2))
    x, t = rng.uniform((-1, 0), 1, (BOUNDARY_POINTS // 2, 2)).T
    boundary = np.hstack([(x, 0 * t, -np.sin(np.pi * x)), (np.sign(x), t, 0 * t)]).T
    return interior.astype("float32"), boundary.astype("float32")


def exact(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    """The Cole-Hopf solution: a ratio of two integrals, each by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    angles = np.pi * (x[..., None] - np.sqrt(4 * VISCOSITY * t)[..., None] * nodes)
    heat = weights * np.exp(-np.cos(angles) / (2 * np.pi * VISCOSITY))
    return -(heat * np.sin(angles)).sum(-1) / heat.sum(-1)


def plot(x: np.ndarray, t: np.ndarray, u: np.ndarray, reference: np.ndarray, path: Path) -> None:
    figure = Figure((9, 5.5), layout="constrained")
    above, below = figure.subfigures(2)
    fields = ("u", u, "RdBu_r"), ("error", abs(u - reference), "magma")
    for axes, (name, field, colors) in zip(above.subplots(1, 2), fields):
        above.colorbar(axes.pcolormesh(t, x, field, cmap=colors, rasterized=True))
        axes.set(title=f"the network's {name}", xlabel="t", ylabel="x")
    for axes, row in zip(below.subplots(1, 3), (25, 50, 75)):
        axes.plot(x[row], reference[row], "k", label="exact")
        axes.plot(x[row], u[row], "r--", label="network")
        axes.set(title=f"t = {t[row, 0]:g}", xlabel="x", ylabel="u")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("reports/burgers.png"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    args.plot.parent.mkdir(parents=True, exist_ok=True)

    nn.manual_seed(args.seed)
    b, model = Builder(), Solution()
    interior = b.input("interior")
    g = b.build(loss_of(model, interior, b.input("boundary")))
    opt = optim.AdamW(model.parameters(), weight_decay=0, max_grad_norm=1.0)
    step, predict = g.compile(opt), g.select(model(interior)).compile()

    x, t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 101))
    grid, reference = np.stack([x, t], -1).reshape(-1, 2).astype("float32"), exact(x, t)
    rng = np.random.default_rng(args.seed)
    for done in range(1, args.steps + 1):
        opt.lr = PEAK_LR * (1 + math.cos(math.pi * (done - 1) / args.steps)) / 2
        loss = step(*draw_points(rng))
        if done % math.ceil(args.steps / 10) == 0 or done == args.steps:
            u = predict(grid).reshape(x.shape)
            error = np.linalg.norm(u - reference) / np.linalg.norm(reference)
            print(f"step {done}: loss {float(loss):.2e}, relative L2 error {error:.2e}", flush=True)
    plot(x, t, u, reference, args.plot)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
