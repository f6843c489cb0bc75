"""The checksum of a tensor's bytes, in files and between ranks."""

from __future__ import annotations

import zlib

import numpy as np

from graph.engines import _kernels
from graph.engines.native import settings


def checksum(data: bytes | memoryview, start: int = 0) -> int:
    """The CRC-32 of two sums for each 64 KiB. It goes on from the CRC `start`."""
    return zlib.crc32(_kernels.block_sums(data, settings.threads), start)


def bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
