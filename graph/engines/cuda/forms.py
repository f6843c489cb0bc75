"""The form of a launch that runs an elementwise program: all that its kernel is compiled for.

A form is a few macros, which csrc/cuda/elementwise.cuh describes. It holds only numbers and the
names of formulas, and of an operand only its dtype and how it may be accessed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from graph.engines.cuda.lowering import misalignment
from graph.engines.dtypes import DTYPE_TABLE, INT64
from graph.engines.program import MAX_ARITY, Program
from graph.engines.tensor import Shape, Tensor

_WIDEST_ACCESS = 16  # bytes


class Access(NamedTuple):
    """How a thread reaches a run of consecutive columns of an operand."""

    dtype: int
    wide: bool
    """The run takes one vectorized load or store."""
    repeated: bool
    """The operand is broadcast, and so has one value for the whole run."""


def is_wide(t: Tensor, axis: int, run: int) -> bool:
    """Whether the runs of that length along an axis are contiguous and aligned, as a Vector of
    vectors.cuh must be."""
    size = t.dtype.itemsize
    alignment = min(run * size, _WIDEST_ACCESS)
    return _has_runs(t.shape, t.strides, axis, alignment // size) and not misalignment(t, alignment)


@lru_cache(maxsize=4096)
def _has_runs(shape: Shape, strides: Shape, axis: int, multiple: int) -> bool:
    """Whether an axis has unit stride, and every other moves by a multiple of so many elements."""
    others = [it for other, it in enumerate(zip(shape, strides)) if other != axis % len(shape)]
    return strides[axis] == 1 and all(n == 1 or stride % multiple == 0 for n, stride in others)


def access(t: Tensor, run: int, may_be_wide: bool) -> Access:
    return Access(DTYPE_TABLE[t.dtype].id, may_be_wide and is_wide(t, -1, run), not t.strides[-1])


@lru_cache(maxsize=1024)
def macros(**values: int | tuple[int, ...]) -> str:
    return "".join(
        f"#define {name} {_listed(value if isinstance(value, tuple) else [value])}\n"
        for name, value in values.items()
    )


@lru_cache(maxsize=4096)
def program_form(
    program: Program, rank: int, outs: tuple[Access, ...], ins: tuple[Access, ...]
) -> str:
    """`ins` are the program's last inputs. The kernel itself fills the registers before them."""
    first_constant = program.inputs
    first_input, first_step = first_constant - len(ins), first_constant + len(program.constants)
    lists: dict[str, Sequence[Iterable[int | str]]] = {
        "INPUTS": [(n, first_input + n, *it) for n, it in enumerate(ins)],
        "CONSTANTS": list(enumerate(range(first_constant, first_step))),
        "STEPS": [
            (f"formula_{formula}", first_step + n, *(arguments * MAX_ARITY)[:MAX_ARITY])
            for n, (formula, arguments) in enumerate(program.steps)
        ],
        "OUTPUTS": [(n, program.outputs[n], it.dtype, it.wide) for n, it in enumerate(outs)],
    }
    text = macros(INTEGERS=program.dtype == INT64, RANK=rank)
    return text + "".join(_list_macro(name, rows) for name, rows in lists.items())


def _list_macro(name: str, rows: Sequence[Iterable[int | str]]) -> str:
    return f"#define {name}(X) {' '.join(f'X({_listed(row)})' for row in rows)}\n"


def _listed(words: Iterable[int | str]) -> str:
    return ", ".join(word if isinstance(word, str) else f"{word:d}" for word in words)
