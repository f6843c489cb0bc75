"""The bytes of one moment, to be summed by role, by module, by line or by any frame."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from arena.diagnostics.sites import Note, Origin, Stack, shortened, site_index
from arena.diagnostics.tables import MAX_ROWS, Column, Tabular, counted
from arena.sizes import format_size

PARAMETERS, GRADIENTS, OPTIMIZER_STATE, SAVED, TEMPORARIES = ROLES = (
    "parameters",
    "gradients",
    "optimizer state",
    "saved activations",
    "temporaries",
)
SINCE = "Since the earlier report"
_FIELDS = ("site", "module", "role", "label")
_MAX_MODULES = 20


class Share(NamedTuple):
    """Blocks that agree in every field but the two counts."""

    nbytes: int
    blocks: int
    label: str | None = None
    site: str | None = None
    stack: Stack = ()
    module: str | None = None
    role: str | None = None
    outside: bool = False
    """It is a tracked model's, and was not allocated in the arena."""


class Group(NamedTuple):
    name: str | None
    nbytes: int
    blocks: int


@dataclass(frozen=True, repr=False)
class Groups(Tabular):
    """Bytes summed by one field or frame."""

    heading: str
    rows: list[Group]
    """Largest first. The name is None for the blocks that have no such field or frame."""

    def _layout(self) -> tuple[list[str], list[Column], list[str]]:
        shown, rest = self.rows[:MAX_ROWS], self.rows[MAX_ROWS:]
        columns = [
            Column("bytes", [format_size(it.nbytes) for it in shown], True),
            Column("blocks", [f"{it.blocks:,}" for it in shown], True),
            Column(self.heading, [shortened(it.name) or "-" for it in shown]),
        ]
        more = f"and {format_size(sum(it.nbytes for it in rest))} in {len(rest):,} more."
        return [] if shown else ["No blocks."], columns, [more] if rest else []


@dataclass(frozen=True, repr=False)
class Usage(Tabular):
    """Who had the live bytes at one moment. With `track`, it prints as modules against roles."""

    moment: str
    shares: Sequence[Share]

    @property
    def nbytes(self) -> int:
        return sum(it.nbytes for it in self.shares)

    @property
    def outside_bytes(self) -> int:
        """The part of `nbytes` that a tracked model keeps outside the arena."""
        return sum(it.nbytes for it in self.shares if it.outside)

    @property
    def roles(self) -> dict[str, int]:
        return _by_role(self.shares)

    @property
    def modules(self) -> dict[str | None, dict[str, int]]:
        """The roles of each module's own bytes, without its children's."""
        return {module: _by_role(shares) for module, shares in _by_module(self.shares).items()}

    def by(self, field: str) -> Groups:
        """Sums by "site", "module", "role" or "label"."""
        if field not in _FIELDS:
            fields = ", ".join(map(repr, _FIELDS))
            raise ValueError(f"by: the field is one of {fields}, not {field!r}; or use by_frame")
        return self._sum(field, lambda share: getattr(share, field))

    def by_frame(self, frame: int | str) -> Groups:
        """Sums by one frame of each stack.

        A number counts from the site: 1 is its caller, and -1 the library's line that it called.
        Text picks the innermost frame that has it in its file's path, or as its function's name.
        """
        if not isinstance(frame, int | str):
            raise TypeError(f"by_frame: a frame is a number or text, not {frame!r}")
        return self._sum("frame", lambda share: _frame_of(share.stack, frame))

    def since(self, earlier: "Usage") -> "Usage":
        """The differences, which may be negative."""
        before = [it._replace(nbytes=-it.nbytes, blocks=-it.blocks) for it in earlier.shares]
        return Usage(SINCE, merged([*self.shares, *before]))

    def to_dict(self) -> dict[str, Any]:
        modules = [{"module": module, **roles} for module, roles in self.modules.items()]
        sizes = {"nbytes": self.nbytes, "outside_bytes": self.outside_bytes}
        return {**sizes, "roles": self.roles, "modules": modules}

    def _sum(self, heading: str, name_of: Callable[[Share], str | None]) -> Groups:
        sums = merged(Share(it.nbytes, it.blocks, name_of(it)) for it in self.shares)
        return Groups(heading, [Group(it.label, it.nbytes, it.blocks) for it in sums])

    def _layout(self) -> tuple[list[str], list[Column], list[str]]:
        title = f"{self.moment}: {format_size(self.nbytes)}"
        if self.outside_bytes:
            title += f", of which {format_size(self.outside_bytes)} lies outside the arena"
        if not any(it.role for it in self.shares):
            return [title + "."], *self.by("site")._layout()[1:]
        rows = [*_rolled_up(_by_module(self.shares)), ("all", self.shares)]
        sizes = [_by_role(shares) for _, shares in rows]
        columns = [
            Column("module", [name for name, _ in rows]),
            Column("total", [format_size(sum(it.values())) for it in sizes], True),
            *(
                Column(role, [format_size(it[role]) if it[role] else "" for it in sizes], True)
                for role in ROLES
            ),
        ]
        return [title + "."], columns, []


def module_and_role(
    note: Note, made: Origin, pinner: Origin | None, tracked: bool
) -> tuple[str | None, str | None]:
    """What a block counts as, in reports and pictures alike. `pinner` is None if it has no pin."""
    module = note.module or (pinner.module if pinner else None) or made.module
    if note.role or not tracked:
        return module, note.role
    return module, SAVED if pinner else TEMPORARIES


def merged(shares: Iterable[Share]) -> list[Share]:
    """Adds up those that differ only in their counts. The largest is first, and none is zero."""
    nbytes: Counter[Any] = Counter()
    blocks: Counter[Any] = Counter()
    for it in shares:
        nbytes[it[2:]] += it.nbytes
        blocks[it[2:]] += it.blocks
    return [
        Share(size, blocks[key], *key) for key, size in nbytes.most_common() if size or blocks[key]
    ]


def _frame_of(stack: Stack, frame: int | str) -> str | None:
    if isinstance(frame, str):
        return next((str(it) for it in stack if frame in it.file or frame == it.function), None)
    index = frame + site_index(stack)
    return str(stack[index]) if 0 <= index < len(stack) else None


def _by_role(shares: Sequence[Share]) -> dict[str, int]:
    return {role: sum(it.nbytes for it in shares if it.role == role) for role in ROLES}


def _by_module(shares: Sequence[Share]) -> dict[str | None, list[Share]]:
    modules: dict[str | None, list[Share]] = {}
    for it in shares:
        modules.setdefault(it.module, []).append(it)
    return modules


_Row = tuple[str, Sequence[Share]]


def _unnumbered(path: str) -> str:
    return re.sub(r"\.\d+", ".", path)


def _rolled_up(modules: dict[str | None, list[Share]]) -> list[_Row]:
    """Opens the tree of modules, largest branch first, for as long as it fits in a table."""

    def size(paths: Iterable[str]) -> int:
        return sum(abs(it.nbytes) for path in paths for it in modules[path])

    def children(paths: Iterable[str], parent: str) -> dict[str, list[str]]:
        depth = parent.count(".") + 2 if parent else 1
        branches: dict[str, list[str]] = {}
        for path in paths:
            branches.setdefault(".".join(path.split(".")[:depth]), []).append(path)
        return branches

    closed = children(filter(None, modules), "")
    final: dict[str, list[str]] = {}
    while closed:
        largest = max(closed, key=lambda name: size(closed[name]))
        # The numbered layers of a stack open together, so that their rows can be compared.
        alike = {it: closed.pop(it) for it in [*closed] if _unnumbered(it) == _unnumbered(largest)}
        opened = {k: v for name, paths in alike.items() for k, v in children(paths, name).items()}
        fits = len(final) + len(closed) + len(opened) <= _MAX_MODULES
        part = sum(map(size, alike.values())) / (size(filter(None, modules)) or 1)
        # One branch with most of the bytes says nothing, so it opens even if rows are then cut.
        worth_it = (fits and part > 0.05) or (len(alike) == 1 and part > 0.5)
        if opened.keys() != alike.keys() and (worth_it or len(opened) == len(alike)):
            closed |= opened
        else:
            final |= {it if paths == [it] else f"{it}.*": paths for it, paths in alike.items()}
    names = sorted(final, key=lambda name: -size(final[name]))
    if rest := names[_MAX_MODULES:]:
        names[_MAX_MODULES:] = [counted(len(rest), "more module")]
        final[names[-1]] = [path for name in rest for path in final[name]]
    rows: list[_Row] = [(it, [s for path in final[it] for s in modules[path]]) for it in names]
    return [*rows, ("in no module", modules[None])] if None in modules else rows
