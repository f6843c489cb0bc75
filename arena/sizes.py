"""Reads the sizes and shapes that users give, and writes sizes as text."""

import operator
import re
from fractions import Fraction
from typing import Any, SupportsIndex

import numpy as np

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?b?)|b|bytes?)?", re.IGNORECASE | re.ASCII)
_PREFIXES = "KMGTP"


def parse_size(size: SupportsIndex | float | str) -> int:
    """Bytes from a number, or from text such as "512M", "1.5 GiB" or "2gb".

    As in GNU tools, K and KiB mean 1024 and KB means 1000, in either case.
    """
    if isinstance(size, str):
        return _parse_text(size)
    if isinstance(size, float):
        if not size.is_integer():
            raise ValueError(f"the size {size} is not a whole number of bytes")
        size = int(size)
    if isinstance(size, bool) or not isinstance(size, SupportsIndex):
        raise TypeError(f"a size is a number of bytes or text such as '64MiB', not {size!r}")
    nbytes = operator.index(size)
    if nbytes < 0:
        raise ValueError(f"the size {nbytes} is negative")
    return nbytes


def _parse_text(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"cannot read {text!r} as a size; write it as '512M', '1.5 GiB' or '2gb'")
    number, prefix, suffix = match.groups()
    if not prefix:
        return int(Fraction(number))
    base = 1000 if suffix.lower() == "b" else 1024
    return int(Fraction(number) * base ** (_PREFIXES.index(prefix.upper()) + 1))


def format_size(nbytes: int) -> str:
    """A byte count for people to read, such as "640 B" or "1.5 GiB"."""
    sign, nbytes = "-" if nbytes < 0 else "", abs(int(nbytes))
    if nbytes < 1024:
        return f"{sign}{nbytes} B"
    for power, prefix in enumerate(_PREFIXES, start=1):
        tenths = round(Fraction(10 * nbytes, 1024**power))
        if tenths < 10240:
            return f"{sign}{tenths / 10:.1f} {prefix}iB"
    return f"{sign}2**{nbytes.bit_length() - 1} B or more"


def parse_shape(shape: Any) -> tuple[int, ...]:
    """The dimensions in an integer or a sequence of them."""
    try:
        dims = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise TypeError(f"a shape is an integer or a sequence of them, not {shape!r}") from None
    if any(dim < 0 for dim in dims):
        raise ValueError(f"the shape {dims} has a negative dimension")
    return dims
