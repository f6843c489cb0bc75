"""The ways to lay the same samples out in batches, and to key outputs by (sample, position)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

import numpy as np

PADDING = -1


@dataclass(frozen=True)
class Config:
    """One layout. The default is canonical: every sample, in order, packed into one row."""

    alone: bool = False
    """Each sample is a batch of its own."""
    chunk_size: int | None = None
    """Columns come this many at a time."""
    permuted: bool = False
    padding: Literal["left", "right"] | None = None
    """Each sample has a row of its own, and all rows are longer than the longest."""

    def __post_init__(self) -> None:
        if self.chunk_size is not None and self.chunk_size < 1:
            raise ValueError(f"chunk_size must be at least 1, or None, not {self.chunk_size}")
        if self.padding not in ("left", "right", None):
            raise ValueError(f"padding is 'left', 'right' or None, not {self.padding!r}")

    @property
    def name(self) -> str:
        batch = "alone" if self.alone else "permuted" if self.permuted else "batch"
        chunks = f"chunks of {self.chunk_size}" if self.chunk_size else "whole"
        return f"{batch}/{chunks}/{self.padding + '-padded' if self.padding else 'packed'}"

    @property
    def transform(self) -> str:
        """What sets it apart from the canonical layout."""
        words = ("batch size", "chunking", "permutation", "padding")
        changed = [word for word, it in zip(words, fields(self)) if getattr(self, it.name)]
        return " and ".join(changed) or "repetition"


CANONICAL = Config()


def build_config_matrix(chunk_size: int | None = 5) -> list[Config]:
    """The canonical layout first. With no `chunk_size` nothing is chunked."""
    whole = [CANONICAL, Config(alone=True), Config(padding="left"), Config(padding="right")]
    chunked = [replace(config, chunk_size=chunk_size) for config in whole if chunk_size]
    return [*whole, Config(permuted=True), *chunked]


@dataclass(frozen=True)
class Batch:
    """What the function under test is called with. `batch[name]` is (rows, time, ...).

    Padding repeats a real token, so it is a valid input, and changes the result if it leaks.
    """

    inputs: dict[str, np.ndarray]
    samples: np.ndarray
    """(rows, time): the sample that each token is from, and -1 for padding."""
    positions: np.ndarray
    """(rows, time): each token's place in its sample."""
    cache: dict[Any, Any] = field(default_factory=dict)
    """For the function's own use, such as a KV cache. It starts empty, and is shared by the
    chunks of these rows."""
    _context: Batch | None = None

    def __getitem__(self, name: str) -> np.ndarray:
        return self.inputs[name]

    @property
    def context(self) -> Batch:
        """The earlier chunks and this one, for a function that keeps no cache."""
        return self._context or self

    @property
    def valid(self) -> np.ndarray:
        return self.samples != PADDING

    @property
    def same_sample(self) -> np.ndarray:
        """(rows, 1, time, context time): where query and key are of one sample."""
        same = self.samples[:, :, None] == self.context.samples[:, None, :]
        return (same & self.valid[:, :, None])[:, None]

    @property
    def mask(self) -> np.ndarray:
        """`same_sample`, less the keys that come after the query."""
        earlier = self.context.positions[:, None, :] <= self.positions[:, :, None]
        return self.same_sample & earlier[:, None]

    def _columns(self, start: int, stop: int, context: Batch | None = None) -> Batch:
        inputs = {name: x[:, start:stop].copy() for name, x in self.inputs.items()}
        samples, positions = (x[:, start:stop].copy() for x in (self.samples, self.positions))
        return Batch(inputs, samples, positions, self.cache, context)


class Keyed(NamedTuple):
    """An output that is not in its batch's layout: `values[i]` is for `samples[i]` at
    `positions[i]`."""

    samples: Any
    positions: Any
    values: Any


class BrokenKeys(Exception):
    """The outputs are not exactly one for each (sample, position)."""


class Workload:
    """Samples of any lengths. Each is an array (length, ...), named "x", or a dict of them."""

    def __init__(self, samples: Sequence[Any]) -> None:
        named = [it if isinstance(it, Mapping) else {"x": it} for it in samples]
        arrays = [{name: np.asarray(x) for name, x in sample.items()} for sample in named]
        if len(arrays) < 2:
            raise ValueError("invariance needs at least two samples to put in a batch")
        for number, sample in enumerate(arrays):
            lengths = {x.shape[0] if x.ndim else 0 for x in sample.values()}
            if _form(sample) != _form(arrays[0]):
                raise ValueError(
                    f"the tokens of sample {number} are {_form(sample)}, "
                    f"but those of sample 0 are {_form(arrays[0])}"
                )
            if len(lengths) != 1 or 0 in lengths:
                shapes = {name: x.shape for name, x in sample.items()}
                raise ValueError(
                    f"sample {number} is {shapes}: its first axes need one length, at least 1"
                )
        self._tokens = {name: np.concatenate([it[name] for it in arrays]) for name in arrays[0]}
        self._lengths = np.array([len(next(iter(sample.values()))) for sample in arrays])
        self._starts = np.cumsum(self._lengths) - self._lengths
        self._samples = np.repeat(np.arange(len(arrays)), self._lengths)
        self._positions = np.arange(len(self._samples)) - self._starts[self._samples]

    @property
    def floats(self) -> set[str]:
        """The float dtypes among its arrays."""
        return {x.dtype.name for x in self._tokens.values() if "float" in x.dtype.name}

    def key(self, token: int) -> tuple[int, int]:
        return int(self._samples[token]), int(self._positions[token])

    def batches(self, config: Config, seed: int) -> Iterator[Batch]:
        order = np.arange(len(self._lengths))
        if config.permuted:  # one cycle, so that every sample moves
            cycle = np.random.default_rng(seed).permutation(order)
            order[cycle] = np.roll(cycle, 1)
        runs = [self._starts[i] + np.arange(self._lengths[i]) for i in order]
        for group in [[run] for run in runs] if config.alone else [runs]:
            batch = self._batch(_grid(group, config.padding))
            time = batch.samples.shape[1]
            for start in range(0, time, step := config.chunk_size or time):
                context = batch._columns(0, start + step) if start else None
                yield batch._columns(start, start + step, context)

    def differs_from_canonical(self, config: Config, seed: int) -> bool:
        """False if, for these samples, the layout comes to the canonical batch."""
        first, canonical = (next(self.batches(it, seed)) for it in (config, CANONICAL))
        return not np.array_equal(first.samples, canonical.samples)

    def _batch(self, grid: np.ndarray) -> Batch:
        inputs = {name: x[grid] for name, x in self._tokens.items()}
        real = grid != PADDING
        samples, positions = self._samples[grid], self._positions[grid]
        return Batch(inputs, np.where(real, samples, PADDING), np.where(real, positions, 0))

    def restore(self, pieces: Sequence[Keyed]) -> np.ndarray:
        """The values in logical order, as (tokens, ...), less those of padding."""
        if len({piece.values.shape[1:] for piece in pieces}) > 1:
            raise BrokenKeys("a token's output changes shape from one call to the next")
        samples, positions, values = map(np.concatenate, zip(*pieces))
        real = samples != PADDING
        samples, positions, values = samples[real], positions[real], values[real]
        known = (samples >= 0) & (samples < len(self._lengths)) & (positions >= 0)
        known[known] = positions[known] < self._lengths[samples[known]]
        if not known.all():
            at = np.argmin(known)
            raise BrokenKeys(f"extra key (sample {samples[at]}, position {positions[at]})")
        tokens = self._starts[samples] + positions
        counts = np.bincount(tokens, minlength=len(self._samples))
        if (counts != 1).any():
            token = int(np.argmax(counts != 1))
            problem = "extra" if counts[token] else "missing"
            raise BrokenKeys("{} key (sample {}, position {})".format(problem, *self.key(token)))
        return values[np.argsort(tokens)]


def _form(sample: Mapping[str, np.ndarray]) -> dict[str, str]:
    return {name: f"{x.dtype} {x.shape[1:]}" for name, x in sample.items()}


def _grid(runs: list[np.ndarray], padding: str | None) -> np.ndarray:
    """The token in each (row, column)."""
    if padding is None:
        return np.concatenate(runs)[None]
    grid = np.full((len(runs), max(map(len, runs)) + 2), PADDING)
    for row, run in zip(grid, runs):
        start = len(row) - len(run) if padding == "left" else 0
        row[start : start + len(run)] = run
    return grid
