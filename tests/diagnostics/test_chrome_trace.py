"""The Chrome trace, as Perfetto's own trace processor reads it."""

import asyncio
import json
import threading

import numpy as np
import pytest
from support import recordings
from support.browser import browser
from support.perfetto import trace_processor
from support.recordings import KIB

from arena import Arena
from graph import Builder, Parameter, ops, optim

SPANS = """select thread.name as thread, slice.name, depth from slice
           join thread_track on thread_track.id = track_id join thread using (utid) order by ts"""


@pytest.fixture(scope="module")
def chromium():
    with browser("chromium") as tab:
        yield tab


@pytest.fixture
def load(chromium, tmp_path):
    """Gives the rows of each query, once the trace has loaded with nothing lost or left open."""

    def load(source, *queries):
        source.save(tmp_path / "trace.json")
        with trace_processor(chromium, (tmp_path / "trace.json").read_bytes()) as query:
            assert query("select name from stats where value > 0 and severity != 'info'") == []
            assert query("select name from slice where dur < 0") == []
            return [query(sql) for sql in queries]

    return load


def overlapping_threads():
    a = Arena()
    started, overlapped, ended = (threading.Event() for _ in range(3))

    def first():
        with rec.span("forward"), rec.span("layer"):
            started.set()
            overlapped.wait()
        ended.set()

    def second():
        started.wait()
        with rec.span("forward"):
            overlapped.set()
            ended.wait()

    with a.record() as rec:
        threads = [threading.Thread(target=it, name=it.__name__) for it in (first, second)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    return rec


def overlapping_tasks():
    async def task(name):
        with rec.span(name):
            await asyncio.sleep(0)

    async def both():
        await asyncio.gather(task("one"), task("two"))

    with Arena().record() as rec:
        asyncio.run(both())
    return rec


OVERLAPS = {
    overlapping_threads: [("first", "forward", 0), ("first", "layer", 1), ("second", "forward", 0)],
    overlapping_tasks: [("MainThread", "one", 0), ("MainThread (2)", "two", 0)],
}


@pytest.mark.parametrize("record", OVERLAPS)
def test_spans_that_overlap_get_tracks_of_their_own(record):
    events = json.loads(record().timeline().chrome_trace())["traceEvents"]
    threads = {it["tid"]: it["args"]["name"] for it in events if it["name"] == "thread_name"}
    spans = [(threads[it["tid"]], it["name"]) for it in events if it["ph"] == "X"]
    assert spans == [span[:2] for span in OVERLAPS[record]]


def test_the_trace_says_what_it_covers():
    timeline = recordings.story().timeline()
    timeline.coverage = ["One process.", "No children."]
    about = json.loads(timeline.chrome_trace())["otherData"]
    assert about["coverage"] == "One process. No children."


@pytest.mark.slow
@pytest.mark.parametrize("record", OVERLAPS)
def test_perfetto_keeps_spans_that_overlap(load, record):
    assert load(record(), SPANS) == [OVERLAPS[record]]


@pytest.mark.slow
def test_perfetto_reads_blocks_counters_and_marks(load):
    def argument(name):
        return f"extract_arg(arg_set_id, 'args.{name}') as {name}"

    blocks, changes, counters, marks = load(
        recordings.story(),
        f"select name, {argument('nbytes')}, {argument('ending')} from slice "
        "where category is not null and depth = 0 order by ts",
        f"select name, {argument('pinned_by')} from slice where depth = 1 order by ts",
        "select name, max(value) as most from counter "
        "join counter_track on counter_track.id = track_id group by name",
        f"select name, {argument('free_bytes')}, {argument('largest_hole')} from slice "
        "where name in ('reset', 'refused') order by ts",
    )
    assert blocks == [
        ("scratch", 256 * KIB, "killed"),
        ("loss", 128 * KIB, "freed"),
        ("spike", 512 * KIB, "freed"),
        ("retained", 256 * KIB, "outlasted"),
    ]
    assert changes[:2] == [("pinned", "logger"), ("deferred", "logger")]
    peaks = {"live": 896, "pinned": 128, "deferred": 128, "retained": 256, "floor": 384}
    assert dict(counters) == {f"{name} bytes": size * KIB for name, size in peaks.items()}
    assert marks == [("reset", None, None), ("refused", 640 * KIB, 640 * KIB)]


@pytest.mark.slow
def test_perfetto_reads_every_block_of_a_crowd_and_of_a_plan(load):
    count = "select count(*) as n from slice where category = 'block' and depth = 0"
    assert load(recordings.crowd(2000), count) == [[(2000,)]]
    b, w = Builder(), Parameter(np.ones((8, 8), "float32"))
    g = b.build(ops.sum(ops.tanh(b.input("x") @ w) @ w))
    step = g.compile(optim.SGD(g.parameters(), lr=0.1))
    step(np.ones((32, 8), "float32"))
    blocks, spans = load(step.plan, count, SPANS)
    assert blocks == [(len(step.plan.allocations),)]
    assert [name for _, name, _ in spans] == ["forward", "backward", "update"]
