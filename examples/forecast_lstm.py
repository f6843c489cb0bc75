"""Forecasts the chaotic Mackey-Glass series with an LSTM, from noisy histories of varying length.

    python examples/forecast_lstm.py

Each batch is padded to its own longest history, and one compiled step serves them all.
"""

import argparse

import numpy as np
from tqdm import trange

from graph import Builder, Value, nn, ops, optim

HORIZON, NOISE, SHORTEST, LONGEST = 20, 0.05, 20, 80


def mackey_glass(count: int, delay: int = 17, substeps: int = 10) -> np.ndarray:
    """dx/dt = 0.2 x(t - delay) / (1 + x(t - delay)^10) - 0.1 x(t), with mean 0 and variance 1."""
    x = [1.2] * (delay * substeps + 1)
    for _ in range((count + 500) * substeps):  # the first 500 points have yet to settle
        past = x[-1 - delay * substeps]
        x.append(x[-1] + (0.2 * past / (1 + past**10) - 0.1 * x[-1]) / substeps)
    series = np.array(x[::substeps][-count:])
    return (series - series.mean()) / series.std()


def draw_batch(series: np.ndarray, size: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    lengths = rng.integers(SHORTEST, LONGEST + 1, size)
    starts = rng.integers(0, len(series) - LONGEST - HORIZON, size)
    times = np.arange(lengths.max())
    history = series[starts[:, None] + times] + rng.normal(0, NOISE, (size, len(times)))
    history[times >= lengths[:, None]] = 0
    return {
        "history": history,
        "lengths": lengths,
        "future": series[starts + lengths - 1 + HORIZON],
    }


class Forecaster(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(1, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, 1)

    def forward(self, history: Value, lengths: Value) -> Value:
        _, (h, _) = self.lstm(history[..., None], lengths=lengths)
        return self.head(h[-1])[:, 0]


def last_points(batch: dict[str, np.ndarray]) -> np.ndarray:
    """The end of each history, as far back as the shortest goes."""
    return np.take_along_axis(batch["history"], batch["lengths"][:, None] + range(-SHORTEST, 0), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps

    rng, (past, held_out) = np.random.default_rng(0), np.split(mackey_glass(10_000), [8000])
    b, model = Builder(), Forecaster(48)
    forecast = model(b.input("history"), b.input("lengths"))
    g = b.build(ops.mse_loss(forecast, b.input("future")))
    opt = optim.AdamW(model.parameters(), max_grad_norm=1.0)
    step = g.compile(opt)
    for done in trange(steps, disable=None):
        opt.lr = 0.01 * (1 - done / steps)
        step(**draw_batch(past, 32, rng))

    train, test = draw_batch(past, 5000, rng), draw_batch(held_out, 500, rng)
    coefficients = np.linalg.lstsq(last_points(train), train["future"])[0]
    forecasts = {
        "last value": last_points(test)[:, -1],
        "linear model": last_points(test) @ coefficients,
        "LSTM": g.select(forecast).forward(test["history"], test["lengths"]),
    }
    print(f"Root mean square error {HORIZON} steps ahead, on data that no model has seen:")
    for name, values in forecasts.items():
        print(f"{name:>14} {np.sqrt(np.mean((values - test['future']) ** 2)):.3f}")


if __name__ == "__main__":
    main()
