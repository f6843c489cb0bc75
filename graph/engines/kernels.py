"""The kernel table of csrc/kernels/kernel_table.h, which says what each kernel does.

A launch gives a kernel three sequences: outs, ins and params.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, NamedTuple

import numpy as np

from graph.engines import _kernels, costs
from graph.engines.dtypes import DTYPE_TABLE
from graph.engines.modes import MODES

Items = Sequence[Any]
Flops = Callable[[Items, Items, Items], float]

_GROUPS = ("outs", "ins", "params")
_CONVERSIONS = {"int": int, "float": float, "flag": bool}


class Argument(NamedTuple):
    name: str
    group: str
    """One of "outs", "ins" and "params"."""
    place: int | slice
    """Where it stands in that group of a launch."""
    type: str
    """One of "tensor", "int", "float", "flag", "mode" and "program"."""
    mode: str | None
    repeated: bool
    optional: bool
    in_place: bool
    narrow: bool
    """It may be a narrow float whose compute dtype is the one that the operands share."""
    addend: bool


@dataclass(frozen=True, eq=False)
class Kernel:
    id: int
    name: str
    outs: tuple[Argument, ...]
    ins: tuple[Argument, ...]
    params: tuple[Argument, ...]
    dtypes: frozenset[np.dtype]
    """What the dtype that its operands share may be. Narrow operands share their compute dtype."""
    cpu_only: bool
    """Only the native engine has it. The others run the definition of the op that launches it."""

    # The traits, by which the compiler knows a kernel.
    primitive: bool
    """Definitions of ops are written in it, so every engine has it."""
    elementwise: bool
    """It only runs the program that is its param. Any output may be the same memory as an input of
    the same layout."""
    takes_epilogue: bool
    """Its param is a program, or None, to run on its result and its inputs after `own_inputs`."""
    cheap_to_repeat: bool
    """Running it again costs about one pass over memory."""
    updates: bool
    """It also reads its outputs."""
    separable: bool
    """No repeat of its arguments depends on another, so a launch may be split into several."""
    strided_rows: bool
    """Its outputs need unit stride only in their last axis."""
    by_rows: bool
    """It treats each index of its operands' first axis alone."""
    continued_by: str
    """For a matrix product, the kernel that adds a later range of the summed axis to its result."""
    checks: str
    """What it calls an index that it may report as out of range."""
    own_inputs: int
    """How many of its inputs do not repeat. They come before those of its program."""
    addend: int | None
    """The position of an optional input that it adds to its first output."""
    in_place: tuple[tuple[int, int], ...]
    """(out, in) pairs that may be the same memory, if they have the same layout."""

    @property
    def flops(self) -> Flops | None:
        """Counts a launch's arithmetic, where that and not memory sets its time."""
        if (count := costs.FLOPS.get(self.name)) is None:
            return None
        return lambda outs, ins, params: count(**self._by_name(outs, ins, params))

    def describe_size(self, outs: Items, ins: Items, params: Items) -> str:
        """A launch's size as a profile shows it: by default, the shape of its largest tensor."""
        if describe := costs.SIZE_DESCRIPTIONS.get(self.name):
            return describe(**self._by_name(outs, ins, params))
        largest = max((t for t in (*outs, *ins) if t is not None), key=lambda t: t.size)
        return "x".join(map(str, largest.shape))

    def runs_on(self, engine: str, dtype: np.dtype) -> bool:
        """Whether the built-in engine of this name has it for this dtype."""
        return dtype in self.dtypes and (engine == "native" or not self.cpu_only)

    def check(self, outs: Items, ins: Items, params: Items) -> np.dtype:
        """Raises TypeError unless the launch has the counts, dtypes and param types of the table.
        Returns the dtype that its operands share. Of an operand it reads only `dtype`."""
        return _kernels.check(self.id, outs, ins, params)

    def arguments(self, outs: Items, ins: Items, params: Items) -> dict[str, Any]:
        """Checks a launch, and returns its arguments by name. One that repeats is a sequence, and
        a param has its declared type."""
        self.check(outs, ins, params)
        named = self._by_name(outs, ins, params)
        for it in self.params:
            if convert := MODES[it.mode] if it.mode else _CONVERSIONS.get(it.type):
                given = named[it.name]
                named[it.name] = [*map(convert, given)] if it.repeated else convert(given)
        return named

    def _by_name(self, *groups: Items) -> dict[str, Any]:
        declared = self.outs, self.ins, self.params
        return {it.name: items[it.place] for own, items in zip(declared, groups) for it in own}


def _arguments(rows: Sequence[dict[str, Any]]) -> tuple[Argument, ...]:
    """The arguments of one group. Those after the run that repeats are placed from the end."""
    run = [i for i, row in enumerate(rows) if row["repeated"]]

    def place(i: int) -> int | slice:
        if i in run:
            return slice(i, run[-1] + 1 - len(rows) or None, len(run))
        return i - len(rows) if run and i > run[-1] else i

    return tuple(Argument(place=place(i), **row) for i, row in enumerate(rows))


def _kernel(id: int, arguments: Sequence[dict[str, Any]], dtypes: int, **fields: Any) -> Kernel:
    for group in _GROUPS:
        fields[group] = _arguments([row for row in arguments if row["group"] == group])
    ins = fields["ins"]
    return Kernel(
        id,
        dtypes=frozenset(dtype for dtype, info in DTYPE_TABLE.items() if dtypes >> info.id & 1),
        own_inputs=sum(not it.repeated for it in ins),
        addend=next((i for i, it in enumerate(ins) if it.addend), None),
        in_place=tuple((0, i) for i, it in enumerate(ins) if it.in_place),
        **fields,
    )


KERNELS = {row["name"]: _kernel(id, **row) for id, row in enumerate(_kernels.SIGNATURES)}


def implementations(package: str, listed_as: str) -> dict[str, Callable[..., None]]:
    """An engine's kernels by name. The modules of `package` list them under the name `listed_as`,
    as functions that are named after their kernels and take the arguments as keywords.

    Each result takes (*leading, outs, ins, params), checks the launch, and passes `leading` on."""

    def adapted(kernel: Kernel, function: Callable[..., None]) -> Callable[..., None]:
        return lambda *given: function(*given[:-3], **kernel.arguments(*given[-3:]))

    found = iter_modules(import_module(package).__path__, f"{package}.")
    functions = [f for it in found for f in getattr(import_module(it.name), listed_as, ())]
    named = {function.__name__.removesuffix("_"): function for function in functions}
    return {name: adapted(KERNELS[name], function) for name, function in named.items()}
