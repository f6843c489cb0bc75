from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

KERNELS: tuple[str, ...]
FORMULAS: tuple[str, ...]
INTEGER_FORMULAS: tuple[str, ...]
ISAS: tuple[str, ...]
MAX_THREADS: int
FLUSH_BITS: int

def launch(
    kernel: int,
    outs: Sequence[Any],
    ins: Sequence[Any],
    params: Sequence[Any],
    threads: int,
    lease: Callable[[int, str], Any],
    /,
) -> None: ...
def scratch(
    kernel: int, outs: Sequence[Any], ins: Sequence[Any], params: Sequence[Any], threads: int, /
) -> int: ...
def isa() -> str: ...
def select_isa(name: str, /) -> bool: ...
def swap_flush_bits(bits: int, /) -> int: ...

class Replay:
    def __init__(
        self,
        launches: tuple[Any, ...],
        threads: int,
        names: tuple[str, ...],
        inputs: tuple[Any, ...],
        outputs: tuple[Any, ...],
        counters: tuple[Any, ...],
        /,
    ) -> None: ...
    def run(self) -> None: ...
    def timed(self) -> np.ndarray: ...
    def call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], /
    ) -> tuple[np.ndarray, ...] | None: ...
