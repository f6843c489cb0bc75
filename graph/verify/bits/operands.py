"""A launch on NumPy arrays: its record, its numbers, and its copies on an engine."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT32, bfloat16
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch
from graph.engines.tensor import Spec, Tensor

Arrays = Sequence[Any]


@dataclass
class Case:
    """Operands are NumPy arrays, or views of them. One array may stand in two places."""

    kernel: str
    outs: Arrays
    ins: Arrays
    params: tuple = ()
    then: Case | None = None
    """A launch that reads the results of this one."""
    formula: str | None = None
    """The one formula of `map` that it is there to test."""

    def chain(self) -> Iterator[Case]:
        yield self
        yield from self.then.chain() if self.then else ()


Cases = Iterator[Case]


class Maker:
    """Makes operands by integer arithmetic, so that they are the same on every machine."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = np.dtype(dtype)
        self._source = np.random.PCG64(0)  # NumPy keeps its raw stream the same in every release

    def _words(self, *shape: int) -> np.ndarray:
        return self._source.random_raw(prod(shape)).reshape(shape)

    def normal(self, *shape: int) -> np.ndarray:
        """Roughly normal: the sum of three numbers that are uniform from -1 to 1."""
        total = (self._words(3, *shape).view(np.int64) >> 2).sum(0)
        return np.array(np.ldexp(total.astype(np.float64), -61), self.dtype)

    def uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        unit = np.ldexp((self._words(*shape) >> 11).astype(np.float64), -53)
        return np.array(low + (high - low) * unit, self.dtype)

    def any_bits(self, count: int) -> np.ndarray:
        """Floats of every size."""
        return self._words(count).astype(f"u{self.dtype.itemsize}").view(self.dtype).copy()

    def integers(self, low: int, high: int, *shape: int) -> np.ndarray:
        return np.array((self._words(*shape) % (high - low)).astype(np.int64) + low)

    def permutation(self, count: int) -> np.ndarray:
        return np.argsort(self._words(count))

    def blank(self, *shape: int) -> np.ndarray:
        return np.full(shape, np.nan, self.dtype)


Family = Callable[[Maker], Cases]


def owner_of(array: np.ndarray) -> Any:
    return array if array.base is None else array.base


def narrowable(*cases: Case) -> list[np.ndarray]:
    """The owners of float32 operands that the kernel table lets be bfloat16 in all these cases."""

    def allowed(case: Case, owner: np.ndarray) -> bool:
        outs, ins = (
            [Spec((), bfloat16()) if x is not None and owner_of(x) is owner else x for x in xs]
            for xs in (case.outs, case.ins)
        )
        try:
            KERNELS[case.kernel].check(outs, ins, case.params)
        except TypeError:
            return False
        return True

    arrays = [x for case in cases for x in (*case.outs, *case.ins) if x is not None]
    owners = {id(owner_of(x)): owner_of(x) for x in arrays if x.dtype == FLOAT32}
    return [owner for owner in owners.values() if all(allowed(case, owner) for case in cases)]


class Mirror:
    """An array is copied to the engine when it is first met, with the same layout, and whatever
    kernels then do to it is kept. `narrowed` has the ids of the owners to copy as bfloat16."""

    def __init__(self, engine: Engine, narrowed: Collection[int] = ()) -> None:
        self.engine, self._narrowed = engine, narrowed
        self._copies: dict[int, tuple[np.ndarray, Tensor]] = {}

    def tensor(self, array: np.ndarray) -> Tensor:
        owner = owner_of(array)
        if id(owner) not in self._copies:
            dtype = bfloat16() if id(owner) in self._narrowed else owner.dtype
            self._copies[id(owner)] = owner, self.engine.memory.upload(owner.ravel("K"), dtype)
        copy = self._copies[id(owner)][1]
        offset = (array.ctypes.data - owner.ctypes.data) // array.itemsize if array.size else 0
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Tensor(copy.buffer, offset, array.shape, strides, copy.dtype)

    def launch_of(self, kernel: str, outs: Arrays, ins: Arrays, params: tuple = ()) -> Launch:
        copies = (tuple(x if x is None else self.tensor(x) for x in xs) for xs in (outs, ins))
        return Launch(kernel, next(copies), next(copies), params)

    def launch(self, kernel: str, outs: Arrays, ins: Arrays, params: tuple = ()) -> None:
        it = self.launch_of(kernel, outs, ins, params)
        self.engine.launch(it.kernel, it.outs, it.ins, it.params)
        self.engine.synchronize()

    def whole(self, array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The copy of all the memory that `array` is a view of, and the original."""
        owner, tensor = self._copies[id(owner_of(array))]
        return self.engine.memory.download(tensor), owner.ravel("K")

    def read(self, array: np.ndarray) -> np.ndarray:
        return self.engine.memory.download(self.tensor(array))
