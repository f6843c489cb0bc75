"""What the page says grows: leaks of every shape, and no steady loop or warm-up."""

import random
from collections import deque

import numpy as np
import pytest
from support.pages import rows
from support.recordings import KIB

from arena import Arena, Label

# This is arithmetic, which one browser is enough for.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("tab", ["chromium"], indirect=True, scope="module"),
]


def recording_of(step, steps=40, resets=False, trace=False):
    """`step(a, kept, n)` runs between a forward and a backward pass of twelve layers."""
    a, kept = Arena(trace=trace, on_warning=lambda message: None), {"list": []}
    with a.record() as rec:
        weights = [a.adopt(16 * KIB, "weight") for _ in range(12)]
        for n in range(steps):
            gradients = []
            saved = [a.adopt(64 * KIB, "activation") for _ in weights]
            step(a, kept, n)
            while saved:
                a.adopt(KIB, "temporary")
                gradients.append(a.adopt(16 * KIB, "gradient"))
                saved.pop()
            if resets:
                a.reset()
    return rec


def leak(a, kept, n):
    kept["list"].append(a.adopt(8 * KIB, "loss"))


def leak_now_and_then(a, kept, n):
    if n % 7 == 0:
        leak(a, kept, n)


def leak_among_its_like(a, kept, n):
    kept["list"].append(a.adopt(64 * KIB, "activation"))


def leak_with_new_labels(a, kept, n):
    kept["list"].append(a.adopt(8 * KIB, f"loss {n}"))


def leak_that_ends_with_its_function(a, kept, n):
    leak(a, kept, n)
    if n == 39:
        kept["list"].clear()


def one_block_that_grows(a, kept, n):
    kept["log"] = a.adopt((n + 1) * KIB, "log")


def late_leak(a, kept, n):
    if n >= 20:
        leak(a, kept, n)


def steady(a, kept, n):
    kept["last"] = a.adopt(8 * KIB, "loss")


def optimizer_state(a, kept, n):
    if n == 0:
        kept["list"] += [a.adopt(16 * KIB, "moment") for _ in range(24)]


def cache_that_fills(a, kept, n):
    kept.setdefault("cache", deque(maxlen=22)).append(a.adopt(8 * KIB, "cached"))


def emptied_each_epoch(a, kept, n):
    leak(a, kept, n)
    if n % 8 == 7:
        kept["list"].clear()


def batches_of_any_length(a, kept, n):
    kept["batch"] = a.adopt(random.Random(n).randrange(1, 99) * KIB, "batch")


def names(page):
    return page.texts("#growth .name")


@pytest.mark.parametrize("resets", [False, True])
@pytest.mark.parametrize(
    ("step", "steps", "name"),
    [
        (leak, 40, "loss"),
        (leak, 5, "loss"),
        (leak_now_and_then, 40, "loss"),
        (leak_among_its_like, 40, "activation"),
        (leak_with_new_labels, 40, "memory of many names"),
        (leak_that_ends_with_its_function, 40, "loss"),
        (one_block_that_grows, 40, "log"),
    ],
)
def test_a_leak_is_named(show, step, steps, name, resets):
    page = show(recording_of(step, steps, resets), by_event=False)
    assert names(page) == [name] and page.text("#growth.alarming p")


@pytest.mark.parametrize("resets", [False, True])
@pytest.mark.parametrize(
    ("step", "steps"),
    [
        (steady, 40),
        (optimizer_state, 2),
        (optimizer_state, 4),
        (optimizer_state, 40),
        (cache_that_fills, 40),
        (emptied_each_epoch, 39),
        (batches_of_any_length, 40),
    ],
)
def test_a_steady_loop_or_a_warm_up_is_no_leak(show, step, steps, resets):
    page = show(recording_of(step, steps, resets), by_event=False)
    assert page.text("#growth p").startswith("Nothing keeps growing")


def test_resets_give_the_growth_of_a_step(show):
    page = show(recording_of(late_leak, 21 + 20, resets=True))
    assert page.text("#growth p") == "loss grows by 168.0 KiB over 40 steps, or 4.2 KiB a step."
    page.click("#growth tbody tr")
    assert page.text("#matches").startswith("loss: 168.0 KiB in 21 blocks")


@pytest.mark.parametrize(("step", "steps"), [(late_leak, 40), (steady, 1)])
def test_a_late_rise_with_no_resets_is_left_open(show, step, steps):
    page = show(recording_of(step, steps))
    assert "Record more steps" in page.text("#growth p") and not page.text("#growth.alarming")


def test_a_span_that_recurs_gives_the_growth_of_a_step(show):
    a, kept = Arena(), []
    with a.record() as rec:
        for _ in range(30):
            with rec.span("batch"):
                kept.append(a.hold(a.adopt(8 * KIB, Label("loss", "net.head")), "logger"))
    page = show(rec)
    assert page.text("#growth p").endswith("or about 8.0 KiB for each \u201cbatch\u201d.")
    assert rows(page, "growth") == ["loss in net.head, pinned by logger +240.0 KiB"]


def test_new_labels_from_one_line_are_one_leak(show):
    page = show(recording_of(leak_with_new_labels, trace=True))
    assert names(page) == [
        f"test_page_growth.py:{leak_with_new_labels.__code__.co_firstlineno + 1}"
    ]


@pytest.mark.parametrize(("clears_up", "least"), [(False, 10), (True, 8.5)])
def test_a_numpy_loop_that_keeps_views(show, clears_up, least):
    weight, batch = np.ones((64, 512), "float32"), np.ones((256, 64), "float32")
    a = Arena(trace=True)
    with a.record() as rec, a.use():
        history = [np.tanh(batch @ weight)[0, :4] for _ in range(20)]
        if clears_up:
            history.clear()
    (row,) = rows(show(rec), "growth")
    assert row.startswith("test_page_growth.py:") and least <= float(row.split()[1]) <= 10
