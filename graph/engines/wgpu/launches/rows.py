"""The grids of a kernel that reduces rows. shaders/rows.wgsl says how to write one."""

from __future__ import annotations

from typing import Any, NamedTuple

from graph.engines.dtypes import FLOAT32
from graph.engines.gpu.lowering import ceil_div, power_of_two
from graph.engines.wgpu.lowering import Lowering

MAX_STAGE, FIRST_SUM_STAGE, SECOND_SUM_STAGE = range(3)

_STEP = 4  # elements that a thread loads at once
_USUAL_SHARE, _SPLIT_SHARE = 16, 64  # elements for each thread, in a whole row and in a split one
_MOST_SHARE = _STEP << 8  # `fold_share` counts its steps in eight digits
_WARP = 32  # threads whose loads should be adjacent
_MOST_ACROSS = 16  # rows that consecutive threads go across, if their elements are interleaved
_BUSY_THREADS = 1 << 16  # about as many as fill a large GPU

_OPTIONAL = {"START": "start_from_zero", "STORE": "store_nothing", "SKIPPED": False}
_OF_PARTS = {"LOAD": "part_load", "TERMS": "part_terms"}


class Rows(NamedTuple):
    number: int
    n: int
    run: int | None = None
    """If the rows' elements are interleaved in memory, how many of one row are adjacent."""

    @property
    def padded(self) -> int:
        return max(power_of_two(self.n), _STEP)

    @property
    def across(self) -> int:
        if self.run is None:
            return 1
        return min(max(_MOST_ACROSS // power_of_two(self.run), 1), power_of_two(self.number))

    def width(self, most: int) -> int:
        """The threads for each row, where `most` may work on a band of `across` rows."""
        adjacent = min(self.padded // _STEP, _WARP // self.across)
        return min(max(self.padded // _USUAL_SHARE, adjacent), most // self.across)

    def is_split(self, group_size: int) -> bool:
        """Whether a row is too long for a workgroup, or would leave most of a GPU idle in one."""
        width = self.width(group_size)
        few = self.number * width < _BUSY_THREADS
        return self.padded // width > (_SPLIT_SHARE if few else _MOST_SHARE)

    def threads(self, width: int) -> int:
        return ceil_div(self.number, self.across) * self.across * width

    def arguments(self, width: int) -> dict[str, int]:
        shares = {"width": width, "steps": self.padded // (_STEP * width)}
        return {"rows": self.number, "n": self.n, "across": self.across.bit_length() - 1, **shares}


def reduce_rows(to: Lowering, rows: Rows, stages: range, /, **kernel: Any) -> None:
    """`kernel` has its functions and their arguments. `SKIPPED` may be a condition on `row`, under
    which no term is read. However the rows are split, their results have the same bits."""
    stores = "STORE" in kernel
    kernel = {**_OPTIONAL, **kernel, "carried": None, "resumes": False}
    if not rows.is_split(to.group_size):
        return _in_workgroups(to, rows, stages, kernel, stores)
    kernel["carried"] = to.scratch((rows.number, 4), FLOAT32)
    for stage in stages:
        left, folding = rows, kernel
        while left.is_split(to.group_size):
            width = left.padded // _SPLIT_SHARE
            parts = to.scratch((rows.number, width, 2), FLOAT32)
            arguments = folding | left.arguments(width)
            to.threads(
                "fold_into_parts", left.threads(width), **arguments, parts=parts, stage=stage
            )
            left, folding = Rows(rows.number, width), kernel | _OF_PARTS | {"earlier_parts": parts}
        _in_workgroups(to, left, range(stage, stage + 1), folding, stores=False)
        kernel["resumes"] = True
    if stores:
        store_rows(to, rows, **kernel)


def store_rows(to: Lowering, rows: Rows, /, **kernel: Any) -> None:
    """Adds the grid that stores the rows, which is all that a kernel with no stages needs."""
    width = rows.width(rows.padded * rows.across)
    arguments = {"carried": None, "resumes": False} | kernel | rows.arguments(width)
    to.threads("store_rows", rows.threads(width), **arguments)


def _in_workgroups(
    to: Lowering, rows: Rows, stages: range, kernel: dict[str, Any], stores: bool
) -> None:
    width = rows.width(to.group_size)
    groups = ceil_div(rows.threads(width), to.group_size)
    arguments = kernel | rows.arguments(width) | {"stage": stages.start, "stop": stages.stop}
    to.groups("reduce_rows", groups, **arguments, STORES=stores)
