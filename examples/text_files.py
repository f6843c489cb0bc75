"""Reads a text file however it was saved."""

from __future__ import annotations

import sys
from pathlib import Path

# Left to choose among all its code pages, the library takes French for Czech and damaged UTF-8 for
# Japanese. Its default threshold of noise, 0.2, refuses text that is rich in punctuation.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_THRESHOLD = 0.5


def read_text(path: Path) -> str:
    """The text with "\\n" line ends. Exits with the reason if there is none to be had."""
    try:
        from charset_normalizer import from_path
    except ImportError:
        sys.exit(f"reading {path} needs charset-normalizer: pip install 'pinarena[demo]'")
    try:
        matches = from_path(
            path, threshold=_THRESHOLD, cp_isolation=_ENCODINGS, preemptive_behaviour=False
        )
        # UTF-8 is the default, and wins over a better score: it is seldom valid by chance.
        ranked = [match.encoding for match in matches]
        encoding = ranked[0] if ranked and "utf_8" not in ranked else "utf_8"
        text = path.read_text(encoding).removeprefix("\ufeff")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not valid {error.encoding} at byte {error.start}: save it as UTF-8")
    if "\0" in text:
        sys.exit(f"{path} holds NUL bytes, so it is not text: save it as UTF-8")
    if not text.strip():
        sys.exit(f"{path} is empty")
    if encoding == "cp1252":
        print(f"{path} is not UTF-8: reading it as Latin-1 (Windows-1252)", file=sys.stderr)
    return text
