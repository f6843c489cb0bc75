"""The Device interface. A device holds memory and moves bytes, and runs no kernels.

To add one, subclass `Device`, list it in `KINDS` in __init__.py, and add it to the tests in
tests/arena/test_device_interface.py. The interface is internal, and may change.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from arena._shim import Heap


@dataclass(frozen=True)
class Slab:
    """The memory of one arena, as the C core takes it. See `pa_config` in pinarena.h."""

    nbytes: int
    """With no `ptr`, 0 asks for address space as large as the machine's memory."""
    ptr: int = 0
    """0 has the core map host memory."""
    alignment: int = 64
    fill: int = 0
    """For memory that the host cannot touch: the address of a C function that writes zeros or
    poison. It runs under the arena's lock, so it cannot be Python."""
    fill_context: int = 0
    owner: object = None
    """Whatever keeps all these addresses valid. It lives as long as any block of the slab."""
    commit: int = 0
    """For addresses that get their memory as the arena fills: the address of a C function, which
    also takes `fill_context`."""


class Device(ABC):
    """Memory in one place, and one queue on which its copies and fills run in order.

    An address is a number that only its device can use. A device whose buffers are handles gives
    each buffer a range of numbers. An array is an object of the device's own library, with NumPy's
    `shape`, `dtype`, `strides`, `nbytes` and `astype`.
    """

    name: ClassVar[str]
    """As in `Arena(device=name)`."""
    libraries: ClassVar[tuple[str, ...]] = ()
    """Those that `Arena.use` can serve. The device's arrays belong to the first."""
    host_visible: ClassVar[bool] = False
    """Whether its arrays are NumPy's, which the host reads and writes in place."""

    @classmethod
    @abstractmethod
    def open(cls, index: int | None) -> Self:
        """The device "name:index", or the current one of this kind."""

    @property
    @abstractmethod
    def location(self) -> str:
        """Devices with one location share their addresses and their queue."""

    # ---- Memory ----

    @abstractmethod
    def allocate_slab(self, capacity: int | None) -> Slab:
        """New memory for an arena. With no capacity, the device chooses the size."""

    def shortage(self) -> str | None:
        """Why a slab with a `commit` cannot grow now."""
        return None

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """A contiguous array outside every slab, which lasts until it is dropped."""

    # ---- Copies and fills. Only downloads and `synchronize` wait for the queue. ----

    @abstractmethod
    def upload(self, target: int, source: np.ndarray) -> None:
        """Copies a contiguous array in. The caller may change it as soon as this returns."""

    @abstractmethod
    def download_all(self, copies: Sequence[tuple[np.ndarray, int]]) -> None:
        """Copies out into each (contiguous array, source address), and waits once."""

    def download(self, target: np.ndarray, source: int) -> None:
        self.download_all([(target, source)])

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Copies between two ranges that do not overlap."""

    @abstractmethod
    def fill(self, target: int, nbytes: int, byte: int) -> None:
        """Sets every byte of a range."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all that is queued."""

    # ---- The library's arrays ----

    @abstractmethod
    def view(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        base: Any,
        offset: int,
        strides: tuple[int, ...] | None,
    ) -> Any:
        """An array over `base`, a Block or a contiguous array, which it keeps alive. `offset` and
        `strides` count bytes."""

    def route(self, heap: Heap, library: str) -> Callable[[], object]:
        """Makes one of `libraries` allocate in `heap`, in this context. The result undoes that."""
        raise NotImplementedError(f"a {self.name} device serves no library")

    def activate(self) -> AbstractContextManager[object]:
        """Inside, the library's own work goes to this device's queue."""
        return nullcontext()

    def check_queue(self) -> None:
        """Raises RuntimeError if the library's work in this thread goes to another queue."""
        return

    def why_unreadable(self, array: Any) -> str | None:
        """Why the queue cannot read this array of the library now, as "is ...". None if it can."""
        return None

    @staticmethod
    @abstractmethod
    def is_array(x: object) -> bool:
        """Whether `x` is an array of the library. It must not import the library to find out."""

    @staticmethod
    @abstractmethod
    def address_of(array: Any) -> int:
        """The address of the first element."""

    @staticmethod
    @abstractmethod
    def owner_of(array: Any) -> object:
        """What keeps its memory alive: a Block, another object that leads to one, or None."""

    @staticmethod
    @abstractmethod
    def to_host(array: Any) -> np.ndarray:
        """Its values as a NumPy array, which is a copy unless the device is host-visible."""

    @staticmethod
    def isa_of(array: Any) -> str | None:
        """The instruction set of the processor that holds it, if the array tells."""
        return None
