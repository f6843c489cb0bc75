"""Reads a text file however it was saved."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path


def parse_with_encoding(parser: argparse.ArgumentParser, files: str) -> argparse.Namespace:
    """Parses the command line, with an `--encoding` for the argument named `files`."""
    parser.add_argument("--encoding", help="of the text, such as cp1252; else UTF-8, or a guess")
    args = parser.parse_args()
    if args.encoding is not None and not getattr(args, files):
        parser.error("--encoding is that of a text file, and none was given")
    return args


def _is_utf_8(data: bytes) -> bool:
    """Text has no NUL, though UTF-8 allows it."""
    return b"\0" not in data and data.decode(errors="ignore").encode() == data


def _guess_encoding(path: Path, data: bytes) -> str:
    try:
        from charset_normalizer import from_bytes
    except ImportError:
        sys.exit(f"{path} is not UTF-8: give --encoding, or pip install 'pinarena[demo]'")
    if (match := from_bytes(data).best()) is None:
        sys.exit(f"{path} is not text in any encoding that could be guessed: give --encoding")
    return match.encoding


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text with "\\n" line ends. Exits with the reason if there is none to be had."""
    try:
        data = path.read_bytes()
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    # The library is not asked about UTF-8: it takes some that is rich in symbols for a code page.
    guessed = encoding is None and not _is_utf_8(data)
    if encoding is None:
        encoding = _guess_encoding(path, data) if guessed else "utf-8"
    try:
        text = data.decode(encoding)
    except LookupError:
        sys.exit(f"there is no text encoding {encoding!r}: name one such as utf-8, cp1252 or gbk")
    except UnicodeError as error:
        sys.exit(f"{path} is not {encoding}, so give another --encoding: {error}")
    if "\0" in text:
        sys.exit(f"{path} holds NUL as {encoding}: it is not text, or needs another --encoding")
    if guessed:
        print(f"{path} is not UTF-8: guessed {encoding}; --encoding names another", file=sys.stderr)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        sys.exit(f"{path} is empty")
    return text
