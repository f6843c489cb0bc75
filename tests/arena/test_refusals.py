"""What ArenaExhausted says of its cause."""

import pytest

from arena import Arena, ArenaExhausted

KIB, MIB = 1 << 10, 1 << 20


def refusal(arena, nbytes):
    with pytest.raises(ArenaExhausted, match="cannot allocate") as caught:
        arena.alloc(nbytes)
    return str(caught.value)


def test_a_full_arena_gives_exact_sizes_where_rounded_ones_would_fit():
    a = Arena("8MiB")
    a.alloc(8 * MIB - 512 * KIB)
    text = refusal(a, 512 * KIB + 8)
    assert "allocate 512.0 KiB (524296 bytes)" in text and "512.0 KiB (524288 bytes) free" in text
    assert "largest hole 512.0 KiB (524288 bytes)" in text and "full: it is 8 B short" in text


def test_a_request_just_over_the_cap():
    text = refusal(Arena("8MiB"), 8 * MIB + 1)
    assert "capacity 8.0 MiB (8388608 bytes)" in text and "larger than the whole capacity" in text


def test_rounding():
    assert "multiple of 64 bytes, here to 128" in refusal(Arena(100), 65)


def test_holes():
    a = Arena(3 * KIB)
    first, _ = a.alloc(KIB), a.alloc(KIB)
    a.free(first)
    assert "not in one piece" in refusal(a, 2 * KIB)


def test_retained_bytes():
    a = Arena(3 * KIB)
    a.alloc(2 * KIB)
    a.reset(retain=True)
    assert "dead blocks are retained.\nThe next reset releases" in refusal(a, 2 * KIB)
