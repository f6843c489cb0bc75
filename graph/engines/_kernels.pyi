from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

KERNELS: tuple[str, ...]
SIGNATURES: tuple[dict[str, Any], ...]
MODES: tuple[tuple[str, tuple[str, ...]], ...]
DTYPES: tuple[tuple[str, int, bool, np.dtype, int], ...]
CUDA_CONSTANTS: tuple[tuple[str, int], ...]
FORMULAS: tuple[str, ...]
FORMULA_ARITIES: tuple[int, ...]
INTEGER_FORMULAS: tuple[str, ...]
ISAS: tuple[str, ...]
ISA_HAS_FMA: tuple[bool, ...]
MAX_RANK: int
MAX_INPUTS: int
MAX_CONSTANTS: int
MAX_STEPS: int
MAX_OUTPUTS: int
MAX_ARITY: int
MAX_THREADS: int
LEAST_OVERLAP: int
MOST_OVERLAP: int
FLUSH_BITS: int

def launch(
    kernel: int,
    outs: Sequence[Any],
    ins: Sequence[Any],
    params: Sequence[Any],
    threads: int,
    lease: Callable[[int, str], Any],
    isa: int | None = None,
    /,
) -> None: ...
def check(
    kernel: int, outs: Sequence[Any], ins: Sequence[Any], params: Sequence[Any], /
) -> np.dtype: ...
def scratch(
    kernel: int,
    outs: Sequence[Any],
    ins: Sequence[Any],
    params: Sequence[Any],
    threads: int,
    isa: int | None = None,
    /,
) -> int: ...
def register_tensor(tensor_type: type, /) -> None: ...
def isa() -> str: ...
def select_isa(name: str, /) -> bool: ...
def block_sums(data: bytes | memoryview, threads: int, /) -> bytes: ...
def use_openmp(address: int, /) -> None: ...
def swap_flush_bits(bits: int, /) -> int: ...
def dlpack_view(tensor: Any, /) -> np.ndarray: ...
def dlpack_arguments(
    tensor_type: type, flag: str, args: Sequence[Any], kwargs: dict[str, Any], /
) -> tuple[tuple[Any, ...], list[np.ndarray]] | None: ...

class Snapshot:
    def __new__(cls, facts: tuple[tuple[int, Any, Any, Any], ...], /) -> Self: ...
    def broken(self) -> Any: ...

class Guard:
    caller: int
    without_resets: Callable[..., Any]
    def __new__(
        cls, arena: Any, without_resets: Callable[..., Any], saved_sets: dict[Any, Any], /
    ) -> Self: ...
    def run(self, function: Callable[..., Any], /, *args: Any) -> Any: ...

class Transaction:
    def __new__(
        cls, function: Callable[..., Any], calls: dict[int, list[Any]], wait: Any, /
    ) -> Self: ...
    @staticmethod
    def begin_commit() -> None: ...
    @staticmethod
    def uninterrupted(function: Callable[[Any], Any], argument: Any, /) -> Any: ...

class Replay:
    def __init__(
        self,
        instructions: tuple[Any, ...],
        registers: dict[Any, int],
        results: int,
        threads: int,
        isa: int | None,
        explain: Callable[[int, Any], BaseException],
        lease: Callable[[int, str], Any] | None,
        hold: Callable[[Any, str], Any] | None,
        saved_sets: dict[Any, Any],
        saved_set_type: type | None,
        /,
    ) -> None: ...
    def run(self, frame: list[Any], arrays: tuple[Any, ...], /) -> list[Any]: ...
    def timed(self, frame: list[Any], arrays: tuple[Any, ...], /) -> np.ndarray: ...
    def stages(self) -> list[tuple[int, int, int, int]]: ...
    def recorded(self, frame: list[Any], arrays: tuple[Any, ...], /) -> tuple[Any, ...]: ...
    @staticmethod
    def signature(args: tuple[Any, ...], kwargs: dict[str, Any], /) -> bytes | None: ...
    @staticmethod
    def opcodes() -> str: ...
