"""Copies and fills, as dispatches. WebGPU's own commands take only whole words, cannot copy within
one buffer, and fill only with zeros."""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np

from arena.devices.wgpu.adapter import ARGUMENT_BYTES, Adapter, Buffer, Dispatch
from arena.devices.wgpu.regions import pieces_of

_WORDS_PER_THREAD = 4
_HEADER = struct.Struct("3I4x")
_INLINE_BYTES = ARGUMENT_BYTES - _HEADER.size
# A thread writes whole words of the target, and keeps those of their bytes that are out of range.
_SHADER = """
// `given` is a source's offset, or a fill's word. `data` is that of a small upload.
struct Move { to: u32, nbytes: u32, given: u32, data: array<vec4u, DATA_QUADS> }
@group(0) @binding(0) var<uniform> args: Move;
@group(0) @binding(1) var<storage, read_write> page: array<u32>;

fn below(bytes: u32) -> u32 {
    return select((1u << (8u * bytes)) - 1u, 0xffffffffu, bytes >= 4u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let stop = args.to + args.nbytes;
    for (var turn = 0u; turn < WORDS_PER_THREAD; turn++) {
        let word = args.to / 4u + (group.x * WORDS_PER_THREAD + turn) * THREADS + lane;
        let at = 4u * word;
        if (at >= stop) { return; }
        let mask = below(stop - at) & ~below(max(args.to, at) - at);
        var bits = value(at) & mask;
        if (mask != 0xffffffffu) { bits |= page[word] & ~mask; }
        page[word] = bits;
    }
}
"""
_FILL = "fn value(at: u32) -> u32 { return args.given; }"
_COPY = """
fn value(at: u32) -> u32 {
    let past = args.given + 4u + at - args.to;  // the first word may begin before the source does
    let low = source(max(past / 4u, 1u) - 1u);
    let shift = past % 4u * 8u;
    if (shift == 0u) { return low; }
    let last = (args.given + args.nbytes - 1u) / 4u;
    return (low >> shift) | (source(min(past / 4u, last)) << (32u - shift));
}
"""
_SECOND = "@group(0) @binding(2) var<storage, read_write> second: array<u32>;"
_WITHIN = _COPY + "fn source(word: u32) -> u32 { return page[word]; }"
_BETWEEN = _COPY + _SECOND + "fn source(word: u32) -> u32 { return second[word]; }"
_INLINE = _COPY + "fn source(word: u32) -> u32 { return args.data[word / 4u][word % 4u]; }"


class Moves:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._pipeline = functools.cache(self._compile)

    def fill(self, target: int, nbytes: int, word: int) -> list[Dispatch]:
        """Each byte gets the one of `word` that has the same place in a word."""
        pieces = pieces_of(target, nbytes)
        return [it for to in pieces for it in self._move(to.buffer, to.offset, to.nbytes, word)]

    def copy(self, target: int, source: int, nbytes: int) -> list[Dispatch]:
        return [
            it
            for to in pieces_of(target, nbytes)
            for of in pieces_of(source + to.start, to.nbytes)
            for it in self._move(to.buffer, to.offset + of.start, of.nbytes, of.offset, of.buffer)
        ]

    def upload(self, target: int, data: np.ndarray) -> list[Dispatch]:
        """`data` is flat uint8. It goes in the arguments, or in a buffer of its own: a write to the
        target's would overtake the dispatches that wait for the same submission."""
        dispatches = []
        for to in pieces_of(target, data.size):
            part = data[to.start : to.start + to.nbytes]
            source = part.tobytes() if part.size <= _INLINE_BYTES else self._adapter.buffer_of(part)
            dispatches += self._move(to.buffer, to.offset, to.nbytes, 0, source)
        return dispatches

    def _move(
        self,
        page: Buffer,
        offset: int,
        nbytes: int,
        given: int,
        source: Buffer | bytes | None = None,
    ) -> list[Dispatch]:
        limits, data = self._adapter.limits, b""
        value = _FILL if source is None else _WITHIN if source is page else _BETWEEN
        if isinstance(source, bytes):
            value, data = _INLINE, source + bytes(-len(source) % 4)
        buffers = (page, source) if value is _BETWEEN else (page,)
        pipeline = self._pipeline(value, len(buffers))
        group_bytes = 4 * _WORDS_PER_THREAD * limits.threads
        most = limits.groups * group_bytes - 4  # an offset within a word takes one word more
        dispatches = []
        for done in range(0, nbytes, most):
            size = min(most, nbytes - done)
            arguments = _HEADER.pack(offset + done, size, given if source is None else given + done)
            groups = -(-(offset % 4 + size) // group_bytes)
            dispatches.append(Dispatch(pipeline, buffers, arguments + data, groups))
        return dispatches

    def _compile(self, value: str, bindings: int) -> Any:
        sizes = {"THREADS": self._adapter.limits.threads, "WORDS_PER_THREAD": _WORDS_PER_THREAD}
        sizes["DATA_QUADS"] = _INLINE_BYTES // 16
        constants = "".join(f"const {name} = {size}u;\n" for name, size in sizes.items())
        return self._adapter.pipeline(constants + _SHADER + value, bindings)
