"""Reports, traces and balance checks."""

import json
import pickle
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.host_device import device_arena
from support.lines import here

from arena import Arena, ArenaExhausted
from arena.diagnostics import sites

KIB, MIB = 1 << 10, 1 << 20


def by_label(report):
    return {holder.label: holder for holder in report.holders}


def test_holders_have_bytes_pins_age_and_deferred_frees():
    a = Arena()
    old = a.alloc(4 * KIB, "cache")
    a.pin(old, "reader#3")
    a.pin(old, "reader#3")
    a.reset()
    a.reset()
    a.free(old)
    a.alloc(64, "batch")
    a.alloc(128, "batch")

    report = a.report()
    cache, batch = report.holders
    assert (cache.label, cache.node, cache.nbytes) == ("cache", "reader#3", 4 * KIB)
    assert (cache.pins, cache.age, cache.deferred) == (2, 2, 1)
    assert (batch.node, batch.nbytes, batch.blocks, batch.pins, batch.age) == (None, 192, 2, 0, 0)
    plain = json.loads(json.dumps(report.to_dict()))
    assert plain["totals"] == a.stats()._asdict()
    assert plain["holders"][0]["pinned_by"] == [{"label": "reader#3", "site": None}]
    assert str(report).splitlines()[3].split() == [
        "4.0",
        "KiB",
        "1",
        "cache",
        "step",
        "2",
        "2",
        "1",
        "reader#3",
    ]


def test_the_floor_is_blamed_only_for_what_it_alone_retains():
    a = Arena()
    a.alloc(8 * KIB)
    a.pin(a.alloc(64, "low"))
    gap = a.alloc(KIB)
    a.alloc(2 * KIB)
    a.pin(a.alloc(64, "high"))
    a.alloc(16 * KIB)
    a.free(gap)
    a.reset()
    a.alloc(KIB, "newcomer")

    report = a.report()
    assert (report.floor.label, report.floor.retained_bytes) == ("high", 2 * KIB)
    assert by_label(report)["low"].retained_bytes == 8 * KIB
    assert by_label(report)["newcomer"].retained_bytes == 0
    assert "held up by 64 B of high (pinned); 2.0 KiB is retained" in str(report)


def test_an_empty_arena_and_a_crowded_one_both_print_briefly():
    a = Arena()
    assert a.report().floor is None and len(str(a.report()).splitlines()) == 2
    for n in range(500):
        a.alloc(64, f"block {n}")
    assert len(str(a.report()).splitlines()) == 16 and "488 more holders" in str(a.report())
    assert len(a.report().to_dict()["holders"]) == 500


def test_since_shows_only_what_grew():
    a = Arena()
    steady, shrinks = a.alloc(MIB, "steady"), a.alloc(KIB, "shrinks")
    a.alloc(KIB, "leak")
    first = a.report()
    a.free(shrinks)
    a.alloc(3 * KIB, "leak")
    second = a.report(since=first)
    assert [(h.label, h.nbytes, h.blocks) for h in second.holders] == [("leak", 3 * KIB, 1)]
    assert second.to_dict()["change"]["live_bytes"] == 2 * KIB and "+3.0 KiB" in str(second)
    assert "No holder grew" in str(a.report(since=second)) and steady.alive

    with pytest.raises(ValueError, match="same arena"):
        Arena().report(since=first)
    with pytest.raises(TypeError, match="earlier report"):
        a.report(since=a.stats())


def test_labels_stay_text_in_a_terminal_and_a_notebook():
    a = Arena()
    a.pin(a.alloc(64, "<b>two\nlines\x1b[2J"), "<i>")
    a.reset()
    assert "two\\nlines\\x1b[2J" in str(a.report()) and "\x1b" not in str(a.report())
    html = a.report()._repr_html_()
    assert "&lt;b&gt;two" in html and "<b>" not in html and "<i>" not in html


def test_a_report_keeps_nothing_alive():
    a = Arena(trace=True)
    a.alloc(64)
    report, gone = a.report(), weakref.ref(a)
    del a
    assert gone() is None and report.stats.live_bytes == 64


def test_a_full_arena_in_use_can_still_report_and_quotes_its_holders():
    a = Arena(4 * KIB, trace=True)
    x, line = a.empty(1024, label="cache"), here()
    with pytest.raises(ArenaExhausted) as caught, a.use():
        assert "cache" in str(a.report())
        np.ones_like(x)
    assert caught.value.holders == ((f"cache from {sites.shortened(line)}", 4 * KIB),)


def test_trace_names_the_lines_of_blocks_and_of_each_pin_that_stands():
    a = Arena(trace=True)
    x, born = a.zeros(16, label="x"), here()
    token = a.hold(x, "balanced")
    _, leaked = a.pin(x[2:], "leak"), here()
    token.release()
    a.pin(x, "also balanced")
    with a.pinned(x):
        a.unpin(x)
    (holder,) = a.report().holders
    assert (holder.site, holder.pinned_by) == (born, (("leak", leaked),))
    a.unpin(x)
    assert a._pin_labels == {}


def test_trace_can_be_switched_on_and_off():
    a = Arena()
    a.alloc(192)
    a.trace = True
    _, line = a.alloc(128), here()
    a.trace = False
    a.alloc(128)
    assert [(h.site, h.nbytes) for h in a.report().holders] == [(None, 320), (line, 128)]


def test_a_hidden_file_is_passed_over(tmp_path):
    scope = {}
    exec(compile("def make(a): return a.alloc(64)", str(tmp_path / "lib.py"), "exec"), scope)
    a = Arena(trace=True)
    scope["make"](a)
    sites.hide(tmp_path)
    _, line = scope["make"](a), here()
    assert [h.site for h in a.report().holders] == [f"{tmp_path}/lib.py:1", line]


def test_assert_unpinned_raises_with_the_holders():
    a = Arena()
    x = a.empty(4, label="activations")
    a.alloc(64, "innocent")
    with a.pinned(x, "logger"), pytest.raises(AssertionError, match="1 pin left") as caught:
        a.assert_unpinned()
    text = str(caught.value)
    assert "activations" in text and "logger" in text and "innocent" not in text
    a.assert_unpinned()


def warnings_of_a_loop(step_bytes, pin_first, start=0):
    heard = []
    a = Arena(on_warning=heard.append)
    for _ in range(start):
        a.reset()
    if not pin_first:
        a.alloc(step_bytes)
    a.pin(a.alloc(64, "loss"), "history")
    for _ in range(200):
        a.reset()
        a.alloc(step_bytes)
    return heard


@pytest.mark.parametrize("start", [0, 1])
def test_an_old_pin_that_retains_much_warns_once(start):
    (message,) = warnings_of_a_loop(4 * MIB, pin_first=False, start=start)
    assert "loss (pinned by history)" in message and "retains 4.0 MiB" in message


def test_pins_that_are_young_or_retain_little_do_not_warn():
    assert warnings_of_a_loop(4 * MIB, pin_first=True) == []
    assert warnings_of_a_loop(KIB, pin_first=False) == []
    a = Arena(on_warning=pytest.fail)
    for _ in range(200):
        a.alloc(4 * MIB)
        with a.pinned(a.alloc(64)):
            a.reset()


def test_trace_names_the_lines_of_adopted_blocks():
    a = Arena(trace=True)
    with a.use():
        ones, first = np.ones(1000), here()  # allocates inside NumPy's own Python
        zeros, second = np.zeros(2000), here()
        total, third = np.concatenate([ones, zeros]), here()
    sizes = {holder.site: holder.nbytes for holder in a.report().holders}
    assert sizes == {first: ones.nbytes, second: zeros.nbytes, third: total.nbytes}


def test_trace_names_the_lines_of_tensors_made_without_the_gil():
    torch = pytest.importorskip("torch")
    a, made = Arena(trace=True), []

    def work():
        with a.use("torch"):
            made.append((torch.nn.functional.relu(torch.ones(1024)), here()))

    threads = [threading.Thread(target=work) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert [(h.site, h.nbytes) for h in a.report().holders] == [(made[0][1], 3 * 4096)]


def test_a_device_arena_traces_and_records_cupys_arrays():
    cupy = pytest.importorskip("cupy")
    a = device_arena("1MiB", trace=True)
    with a.record() as rec, a.use():
        x, line = cupy.empty(256, "float32"), here()
    assert [(h.site, h.kind, h.nbytes) for h in a.report().holders] == [(line, "adopted", x.nbytes)]
    assert [it.nbytes for it in rec.timeline().rectangles] == [x.nbytes]


def test_reports_that_release_0_1_pickled_do_all_that_new_ones_do():
    """The file holds the same three reports, made by the same calls."""
    a = Arena("1MiB")
    a.alloc(KIB, "weights")
    earlier = a.report()
    a.pin(a.alloc(4 * KIB, "kept"), "keeper")
    a.alloc(64, "weights")
    new = earlier, a.report(), a.report(since=earlier)
    old = pickle.loads((Path(__file__).parent / "data/version-1-reports.pickle").read_bytes())

    def answers(reports):
        reports = [*reports, reports[1].since(reports[0]), reports[2].since(reports[0])]
        return [(str(it), it.to_dict(), it.by("label").rows, it.peak) for it in reports]

    assert answers(old) == answers(new) == answers(pickle.loads(pickle.dumps(new)))
    assert old[2].by("label").rows == [("kept", 4 * KIB, 1), ("weights", 64, 1)]
