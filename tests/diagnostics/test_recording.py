"""Recordings, checked against the arena's own totals, and their Chrome traces."""

import gc
import json
import os
import random
import subprocess
import sys
import threading
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from support.recordings import random_call

import arena
from arena import Arena, ArenaExhausted, ArenaWarning
from arena.diagnostics.history import BlockState as State
from arena.diagnostics.sites import Note
from graph import Builder, Parameter, ops, optim


def totals_at(timeline, tick):
    nbytes = Counter()
    for it in timeline.rectangles:
        if it.start <= tick < it.stop:
            nbytes[it.state] += it.nbytes
    pinned = nbytes[State.PINNED] + nbytes[State.DEFERRED]
    return nbytes[State.LIVE] + pinned, pinned, nbytes[State.DEFERRED], nbytes[State.RETAINED]


@pytest.mark.parametrize("seed", range(6))
def test_the_picture_agrees_with_the_stats_after_every_call(seed):
    rng, blocks, arrays = random.Random(seed), [], []
    a = Arena(on_warning=lambda message: None, poison=seed % 2, trace=seed % 3 == 0)
    for _ in range(100):
        random_call(a, rng, blocks, arrays)
    a.alloc(64)
    a.reset(retain=True)
    history = []
    with a.record() as rec:
        for _ in range(500):
            history.append((a.stats(), rec._log.latest - rec._log.start))
            random_call(a, rng, blocks, arrays)
    timeline = rec.timeline()
    for stats, when in history:
        tick = timeline.times.index(when)
        expected = stats.live_bytes, stats.pinned_bytes, stats.deferred_bytes, stats.retained_bytes
        assert totals_at(timeline, tick) == expected
        assert [floor for at, floor in timeline.floors if at <= tick][-1] == stats.floor
        there = sorted(
            (r.offset, r.nbytes) for r in timeline.rectangles if r.start <= tick < r.stop
        )
        assert all(low + size <= high for (low, size), (high, _) in pairwise(there))
    assert len(timeline.resets) == a.epoch - history[0][0].epoch


def test_a_full_buffer_drops_events_and_says_so(tmp_path):
    a = Arena()
    with a.record(max_events=10) as rec:
        for _ in range(50):
            a.free(a.alloc(64))
    assert (rec.events, rec.dropped) == (10, 90)
    with pytest.warns(ArenaWarning, match="90 events were dropped"):
        rec.save(tmp_path / "full.json")
    assert "90 events" in json.loads((tmp_path / "full.json").read_text())["otherData"]["warning"]


def test_recordings_overlap_and_see_every_thread():
    a = Arena()

    def work():
        for _ in range(500):
            a.lease(64, "worker")

    outer = a.record().__enter__()
    a.alloc(64)
    with a.record() as inner:
        outer.__exit__()
        threads = [threading.Thread(target=work) for _ in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    a.alloc(64)
    assert (outer.events, inner.events, a.recordings) == (1, 3001, ())


def test_a_span_that_is_still_open_runs_to_the_end():
    with (rec := Arena().record()).span("interrupted"):
        rec.__enter__().__exit__()
        timeline = rec.timeline()
    assert [span[:3] for span in timeline.spans] == [("interrupted", 0, timeline.times[-1])]


def test_notes_that_come_with_the_closing_report_are_kept(monkeypatch):
    a = Arena()
    block, report = a.alloc(64), Arena.report

    def note_and_report(arena):
        for recording in arena.recordings:
            recording.notes[block.id] = Note("gradients", "head")
        return report(arena)

    monkeypatch.setattr(Arena, "report", note_and_report)
    with a.record() as rec:
        pass
    (traits,), _ = rec.timeline().traits()
    assert (traits.role, traits.module, a.recordings) == ("gradients", "head", ())


def test_misuse_is_refused(tmp_path):
    a = Arena()
    with pytest.raises(ValueError, match="at least 1"):
        a.record(max_events=0)
    with a.record() as rec, pytest.raises(RuntimeError, match="after its `with`"):
        rec.save(tmp_path / "early.html")
    with pytest.raises(RuntimeError, match="runs once"), rec:
        pass
    with pytest.raises(ValueError, match=r"end the name in \.html"):
        rec.save(tmp_path / "picture.png")
    assert not list(tmp_path.iterdir())


def test_an_abandoned_recording_stops_before_its_buffer_goes():
    a = Arena(trace=True)
    a.record().__enter__()
    with a.use():
        x = np.zeros(1000)
    del a
    gc.collect()
    x.resize(100_000, refcheck=False)
    assert not x.any()


def test_the_chrome_trace_has_lifetimes_counters_and_marks(tmp_path):
    a = Arena("4KiB")
    with pytest.raises(ArenaExhausted, match="cannot allocate"), a.record() as rec:
        with rec.span("load"):
            a.alloc(1024, "scratch")
            a.pin(a.alloc(128, "loss"), "logger")
        a.reset()
        a.alloc(4096)
    rec.save(tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]

    def of(phase):
        return [event for event in events if event["ph"] == phase]

    slices = [sorted((e["cat"], e["id"], e["name"]) for e in of(phase)) for phase in "be"]
    assert slices[0] == slices[1]
    assert [name for _, _, name in slices[0]] == ["scratch", "loss", "retained"]
    assert [e["args"]["pinned_by"] for e in of("n")] == ["logger"]
    assert [e["args"]["bytes"] for e in of("C") if e["name"] == "live"] == [0, 1024, 1152, 128]
    assert [e["args"]["bytes"] for e in of("C") if e["name"] == "pinned"] == [0, 128]
    assert [e["name"] for e in of("i")] == ["reset", "refused"]
    (span,) = of("X")
    assert span["ts"] <= of("b")[0]["ts"] <= span["ts"] + span["dur"] <= of("i")[0]["ts"]
    assert [e["ts"] for e in events] == sorted(e["ts"] for e in events)


@pytest.fixture
def small_graph():
    b, w = Builder(), Parameter(np.ones((8, 8), "float32"))
    return b.build(ops.sum(ops.tanh(b.input("x") @ w) @ w)), np.ones((32, 8), "float32")


def test_a_graph_marks_its_passes(small_graph):
    g, x = small_graph
    step = g.compile()
    with g.arena.record() as rec:
        g.forward(x)
        g.backward()
        step(x)
    timeline = rec.timeline()
    forward, backward, _ = timeline.spans
    assert [span.name for span in timeline.spans] == ["forward", "backward", "step"]
    pinned = [it for it in timeline.rectangles if it.pins]
    assert {timeline.names[it.pinner][0] for it in pinned} == {"matmul#0", "tanh#1", "matmul#2"}
    assert forward.start < timeline.times[min(it.start for it in pinned)] < forward.stop
    assert backward.start < timeline.times[max(it.stop for it in pinned)] < backward.stop


def test_a_plans_trace_peaks_at_its_lower_bound(small_graph, tmp_path):
    g, x = small_graph
    step = g.compile(optim.SGD(g.parameters(), lr=0.1))
    step(x)
    step.plan.save(tmp_path / "plan.json")
    events = json.loads((tmp_path / "plan.json").read_text())["traceEvents"]
    live = [e["args"]["bytes"] for e in events if (e["ph"], e["name"]) == ("C", "live")]
    assert max(live) == step.plan.lower_bound
    assert sum(e["ph"] == "b" for e in events) == len(step.plan.allocations)
    assert [e["name"] for e in events if e["ph"] == "X"] == ["forward", "backward", "update"]


def run(tmp_path, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(arena.__file__).parents[1])}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)


SCRIPT = """\
import os
import numpy as np
from arena import Arena
x = np.ones(1000)
Arena().alloc(1 << 20, "mine")
Arena()
os.chdir("..")
raise SystemExit(3)
"""


def test_report_draws_numpys_arena_and_the_scripts_own_however_it_ends(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = run(tmp_path, "-m", "arena", "--report", "out.html", "script.py")
    assert result.returncode == 3 and "wrote its own arena 1 to" in result.stderr
    assert sorted(path.name for path in tmp_path.glob("out*")) == ["out-2.html", "out.html"]
    assert '"mine"' in (tmp_path / "out.html").read_text()
    assert "script.py:4" in (tmp_path / "out-2.html").read_text()


@pytest.mark.parametrize("path", ["script.py", "missing/out.html"])
def test_report_refuses_a_bad_path_before_the_script_runs(tmp_path, path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = run(tmp_path, "-m", "arena", "--report", path, "script.py")
    assert result.returncode == 2 and repr(path) in result.stderr
    assert (tmp_path / "script.py").read_text() == SCRIPT


def test_the_example_finds_its_three_bugs(tmp_path):
    example = Path(__file__).parents[2] / "examples/find_a_leak.py"
    output = run(tmp_path, example, "--picture", "leak.html").stdout
    assert "live +10.0 MiB" in output and "1.0 MiB is retained because of it" in output
    assert "[nan nan nan]" in output and "Cube#0: self.square keeps a step block" in output
    assert (tmp_path / "leak.html").exists()
