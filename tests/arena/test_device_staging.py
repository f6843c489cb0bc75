"""Copies between the host and a GPU whose stream runs behind it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.emulator.device import Counts, emulated_device, setting  # skips without CuPy

from arena import Arena
from arena.devices import address_of, cuda_staging, device_of

BUFFER = 256


@pytest.fixture(autouse=True)
def behind():
    gc.collect()  # an arena that goes lets the stream catch up
    with setting(behind=True):
        yield


@pytest.fixture
def a(monkeypatch):
    for name in ("UPLOAD_BUFFER_BYTES", "DOWNLOAD_BUFFER_BYTES"):
        monkeypatch.setattr(cuda_staging, name, BUFFER)
    monkeypatch.setattr(cuda_staging, "MAX_UPLOAD_BUFFERS", 4)
    return Arena(device=emulated_device())


def read(a, *arrays):
    copies = [(np.empty(it.shape, it.dtype), address_of(it)) for it in arrays]
    device_of(a).download_all(copies)
    return [target.tolist() for target, _ in copies]


def test_an_upload_does_not_wait_and_its_source_may_change_at_once():
    a = Arena(device=emulated_device())
    counts, source, x = Counts(), np.arange(3.0), a.empty(3, "float64")
    device_of(a).upload(address_of(x), source)
    y = a.array(source)
    source[:] = -1
    assert (counts.waits, counts.pageable_copies) == (0, 0)
    assert read(a, x, y) == [[0, 1, 2]] * 2


@pytest.mark.parametrize("nbytes", [0, 1, 100, BUFFER, BUFFER + 1, 9 * BUFFER])
def test_no_buffer_is_written_again_before_the_stream_has_read_it(a, nbytes):
    sources = np.random.default_rng(0).integers(256, size=(30, nbytes), dtype="uint8")
    assert read(a, *[a.array(it) for it in sources]) == sources.tolist()


def test_an_upload_waits_only_when_every_buffer_is_unread(a):
    counts = Counts()
    for _ in range(3):
        a.array(np.zeros(3 * BUFFER, "uint8"))
        device_of(a).synchronize()
    assert counts.waits == 3
    a.array(np.zeros(4 * BUFFER, "uint8"))
    assert counts.waits == 4 and counts.live_handles == 3  # an event for each full buffer


@pytest.mark.parametrize(
    ("sizes", "downloads", "pageable"),
    [([], 0, 0), ([0], 0, 0), ([5], 1, 0), ([1, 0, 65, 3], 1, 0), ([2, BUFFER + 1, 2], 2, 1)],
)
def test_small_results_are_one_download_and_any_are_one_wait(a, sizes, downloads, pageable):
    sources = [np.arange(n, 2 * n).astype("uint8") for n in sizes]
    arrays, counts = [a.array(it) for it in sources], Counts()
    assert read(a, *arrays) == [it.tolist() for it in sources]
    assert (counts.downloads, counts.pageable_copies, counts.waits) == (downloads, pageable, 1)


def test_scalars_and_bfloat16_make_the_round_trip(a):
    assert read(a, a.array(2.5), a.array([1.5, -3], "bfloat16")) == [2.5, [1.5, -3]]


def test_threads_share_the_buffers(a):
    def round_trips(n):
        return all(read(a, a.array([n] * 9), a.array(i)) == [[n] * 9, i] for i in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(round_trips, range(4)))
