"""Reads a text file, and guesses its encoding if none is given.

The guess can confuse similar code pages, or take UTF-8 that is rich in symbols for one of them. So
any guess but UTF-8 is printed, and `--encoding` overrides it.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path


def parse_with_encoding(parser: argparse.ArgumentParser, files: str) -> argparse.Namespace:
    """Parses the command line, with an `--encoding` for the argument named `files`."""
    parser.add_argument("--encoding", help="of the text, such as utf-8; otherwise it is guessed")
    args = parser.parse_args()
    if args.encoding is not None and not getattr(args, files):
        parser.error("--encoding is that of a text file, and none was given")
    return args


def _guess_encoding(path: Path, data: bytes) -> str:
    try:
        from charset_normalizer import from_bytes
    except ImportError:
        sys.exit(f"to read {path}, give --encoding, or pip install 'pinarena[demo]'")
    # The option makes it judge by the bytes alone, and not by an encoding that the text mentions.
    if (match := from_bytes(data, preemptive_behaviour=False).best()) is None:
        sys.exit(f"{path} is not text in any encoding that could be guessed: give --encoding")
    if match.encoding not in ("ascii", "utf_8"):
        print(f"{path}: guessed {match.encoding}; --encoding names another", file=sys.stderr)
    return match.encoding


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text with "\\n" line ends. Exits with the reason if there is none to be had."""
    try:
        data = path.read_bytes()
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    if encoding is None:
        encoding = _guess_encoding(path, data)
    try:
        text = data.decode(encoding)
    except LookupError:
        sys.exit(f"there is no text encoding {encoding!r}: name one such as utf-8, cp1252 or gbk")
    except UnicodeError as error:
        sys.exit(f"{path} is not {encoding}, so give another --encoding: {error}")
    if "\0" in text:
        sys.exit(f"{path} holds NUL as {encoding}: it is not text, or needs another --encoding")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        sys.exit(f"{path} is empty")
    return text
