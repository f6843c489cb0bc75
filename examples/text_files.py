"""Reads a text file however it was saved."""

from __future__ import annotations

import codecs
import sys
from pathlib import Path

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Windows-1252 is Latin-1 with quotation marks and dashes where Latin-1 has unused controls.
_WINDOWS_1252 = {b: bytes([b]).decode("cp1252", "ignore") or chr(b) for b in range(0x80, 0xA0)}


def read_text(path: Path) -> str:
    """The text with "\\n" line ends. Exits with the reason if there is none to be had."""
    try:
        text = _decode(path.read_bytes(), path)
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not valid {error.encoding} at byte {error.start}: save it as UTF-8")
    if "\0" in text:
        sys.exit(f"{path} holds NUL bytes, so it is not text: save it as UTF-8")
    if not text.strip():
        sys.exit(f"{path} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes, path: Path) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding)
    # With no mark, UTF-16 shows in the zero half of each space, digit and Latin letter.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) / 40 + 4 * min(even, odd):
        return data.decode("utf-16-be" if even > odd else "utf-16-le")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        if not data.decode("utf-8", "ignore").isascii():
            raise  # damaged UTF-8, which Latin-1 would turn into nonsense
    print(f"{path} is not UTF-8: reading it as Latin-1 (Windows-1252)", file=sys.stderr)
    return data.decode("latin-1").translate(_WINDOWS_1252)
