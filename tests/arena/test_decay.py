"""Memory goes back to the system. csrc/tests/arena_decay.c tests the policy in detail."""

import gc
import resource
import time
from pathlib import Path

import numpy as np
import pytest

from arena import Arena

MiB = 1 << 20
DELAY = 0.02


def resident_mib(address):
    """Of the 512 MiB from this address."""
    total, inside = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        key, value = line.split()[:2]
        if not key.endswith(":"):
            inside = address <= int(key.partition("-")[0], 16) < address + 512 * MiB
        elif inside and key == "Rss:":
            total += int(value)
    return total / 1024


def after_a_spike(a, mib=64):
    """The arena's address, and a small array that lies above the spike."""
    with a.use():
        spike, kept = np.ones(mib * MiB, "uint8"), np.arange(1000)
    base = spike.ctypes.data - a.block_of(spike).offset
    del spike
    assert resident_mib(base) >= mib
    return base, kept


def make_small_arrays(a, count, pause):
    with a.use():
        for _ in range(count):
            time.sleep(pause)
            np.ones(10)


def test_a_spike_goes_back_by_default():
    a = Arena("512MiB")
    base, kept = after_a_spike(a, 400)
    make_small_arrays(a, 3, 0.5)
    assert resident_mib(base) < 8 and kept[-1] == 999
    with a.use():
        assert not np.zeros(8 * MiB).any()
    a.check()


@pytest.mark.parametrize("options", [{"decay": None}, {"decay": DELAY, "poison": True}])
def test_never_and_poison_keep_the_pages(options):
    a = Arena("512MiB", **options)
    base, _ = after_a_spike(a)
    make_small_arrays(a, 3, 2 * DELAY)
    assert resident_mib(base) >= 64
    a.decay, a.poison = DELAY, False
    make_small_arrays(a, 3, 2 * DELAY)
    assert resident_mib(base) < 8


def test_a_loop_with_long_pauses_has_no_page_faults():
    a, faults = Arena(decay=DELAY), []
    for _ in range(6):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        with a.use():
            np.ones(128 * MiB, "uint8")
        faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
        # The first pause is the longest, so that a busy machine cannot make a later one longer.
        make_small_arrays(a, 2, (15 if len(faults) == 1 else 2) * DELAY)
    assert faults[1] >= 63 and sum(faults[2:]) < 32


@pytest.mark.parametrize("close", [True, False])
def test_the_end_gives_back_while_arrays_live_on(close):
    a = Arena("512MiB", decay=None)
    with a.use():
        late = np.ones(32 * MiB, "uint8")
    base, kept = after_a_spike(a)
    if close:
        a.close()
    else:
        del a
        gc.collect()
    assert 32 <= resident_mib(base) < 40
    del late
    assert resident_mib(base) < 8
    if not close:
        kept.resize(MiB, refcheck=False)
    assert kept[999] == 999 and not kept[1000:].any()


def test_the_delay_is_an_option():
    assert Arena().decay == 1
    assert Arena(**Arena(decay=np.float32(2.5)).options()).decay == 2.5
    assert Arena(**Arena(decay=None).options()).decay is None


@pytest.mark.parametrize(
    ("bad", "error"),
    [(-1, ValueError), (float("nan"), ValueError), ("1s", TypeError), (False, TypeError)],
)
def test_a_bad_delay_is_refused(bad, error):
    with pytest.raises(error, match="decay is a number of seconds"):
        Arena(decay=bad)


def test_a_dropped_arena_frees_the_step_blocks_that_nothing_refers_to():
    a = Arena("512MiB")
    early, late, kept = (a.empty(n, "uint8") for n in (64 * MiB, 32 * MiB, 10))
    early[:] = late[:] = kept[:] = 1
    base = early.ctypes.data
    del early, a
    gc.collect()
    assert 32 <= resident_mib(base) < 40 and late.all()
    del late
    assert resident_mib(base) < 8 and kept.all()
