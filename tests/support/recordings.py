"""Recordings, and work to record."""

from contextlib import suppress

import numpy as np

from arena import Arena, ArenaExhausted

KIB = 1 << 10


def story():
    """Every state of a block, a span, a reset with a floor, and a refusal."""
    a = Arena("1MiB", trace=True)
    with a.record() as rec:
        a.alloc(256 * KIB, "scratch")
        loss = a.alloc(128 * KIB, "loss")
        a.pin(loss, "logger")
        with rec.span("burst"):
            a.free(a.alloc(512 * KIB, "spike"))
        a.reset()
        a.free(loss)
        with suppress(ArenaExhausted):
            a.alloc(700 * KIB)
        a.unpin(loss)
    return rec


def crowd(blocks):
    """Steps of 200 blocks from many labels, each of which leaves one pinned block behind."""
    a = Arena(on_warning=lambda message: None)
    with a.record() as rec:
        for n in range(blocks):
            if n % 200 < 199:
                a.alloc(1024 * (1 + n % 50), "needle" if n == 77_777 else f"layer{n % 199}.out")
            else:
                a.pin(a.alloc(4096, "loss"), "logger")
                a.reset()
    return rec


def random_call(a, rng, blocks, arrays):
    blocks[:] = [block for block in blocks if block.alive]
    block = rng.choice(blocks) if blocks else a.alloc(1)
    roll = rng.random()
    if roll < 0.25:
        blocks.append(a.alloc(rng.randrange(2000)))
    elif roll < 0.4:
        with a.use():
            arrays.append(rng.choice([np.empty, np.zeros])(rng.randrange(1, 200)))
        blocks.append(a.block_of(arrays[-1]))
    elif roll < 0.5 and arrays:
        arrays.pop(rng.randrange(len(arrays)))
    elif roll < 0.57 and arrays:
        rng.choice(arrays).resize(rng.randrange(1, 400), refcheck=False)
    elif roll < 0.93:
        rng.choice([a.pin, a.unpin, a.free])(block)
    elif roll < 0.99:
        a.reset(retain=rng.random() < 0.3)
    else:
        a.mark_step_boundary()
