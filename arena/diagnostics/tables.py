"""Tables as text for a terminal and as HTML for a notebook."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

MAX_ROWS = 12


class Column(NamedTuple):
    heading: str
    cells: Sequence[str]
    numeric: bool = False


class Tabular:
    """Prints as some lines, a table and some more lines. A column with no text is left out."""

    def _layout(self) -> tuple[list[str], list[Column], list[str]]:
        raise NotImplementedError

    def _appendices(self) -> list["Tabular"]:
        return []

    def __repr__(self) -> str:
        above, columns, below = self._layout()
        lines = [*map(printable, above), *text_table(columns), *map(printable, below)]
        return "\n\n".join(["\n".join(lines), *map(repr, self._appendices())])

    def _repr_html_(self) -> str:
        above, columns, below = self._layout()
        more = "".join(it._repr_html_() for it in self._appendices())
        return f"<div>{_paragraphs(above)}{_html_table(columns)}{_paragraphs(below)}{more}</div>"


def printable(text: str) -> str:
    """Spells out line breaks and terminal escapes, so that a label stays in its cell."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def text_table(columns: Sequence[Column]) -> list[str]:
    padded = []
    for heading, cells, numeric in columns:
        if any(cells):
            texts = [heading, *map(printable, cells)]
            width = max(map(len, texts))
            padded.append([text.rjust(width) if numeric else text.ljust(width) for text in texts])
    return ["  " + "  ".join(row).rstrip() for row in zip(*padded)]


def _paragraphs(lines: Sequence[str]) -> str:
    return "".join(f"<p>{escape(printable(line))}</p>" for line in lines)


def _html_table(columns: Sequence[Column]) -> str:
    tagged = []
    for heading, cells, numeric in columns:
        if any(cells):
            style = f' style="text-align: {"right" if numeric else "left"}"'
            body = [f"<td{style}>{escape(printable(cell))}</td>" for cell in cells]
            tagged.append([f"<th{style}>{heading}</th>", *body])
    rows = "".join(f"<tr>{''.join(row)}</tr>" for row in zip(*tagged))
    return f"<table>{rows}</table>" if rows else ""
