"""What the page says, on opening, about the peak, the floor and refusals."""

import random
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from support import recordings
from support.pages import LIVE, PINNED, block_point, extent, group_by, point, rows
from support.recordings import KIB

from arena import Arena, ArenaExhausted, format_size
from arena.diagnostics.history import Ending, Rectangle, Refusal
from arena.diagnostics.sites import Frame, Note, Origin
from arena.diagnostics.timeline import Timeline
from graph import Builder, Parameter, ops


def tracked_model():
    """Blocks of 1, 2, 4, 8, 16 and 32 KiB, so that every sum tells which it is made of."""
    main = Frame("/me/train.py", 30, "main", False)
    forward = (Frame("/me/model.py", 7, "forward", False), main)
    linear = (Frame("/lib/nn/linear.py", 125, "forward", True), *forward)
    names = {
        0: Origin(None),
        1: Origin(None, "/me/train.py:30", (main,)),
        2: Origin(None, "/me/model.py:7", linear, "net.layer.0.up"),
        3: Origin(None, "/me/model.py:7", forward, "net.layer.1"),
    }
    blocks = [(1, 0), (1, 0), (2, 3), (2, 3), (2, 0), (3, 0)]  # (name, pinner)
    rectangles = []
    for n, (name, pinner) in enumerate(blocks):
        size, (state, pins) = KIB << n, (PINNED, 1) if pinner else (LIVE, 0)
        rectangles.append(
            Rectangle(n, 1, 2, size, size, state, name, pinner, pins, Ending.OUTLASTED)
        )
    notes = {
        0: Note("parameters", "net.head"),
        1: Note("gradients", "net.head"),
        2: Note(None, "net.layer.0.down", "AddmmBackward0"),
    }
    return Timeline("model", 2, rectangles, names, times=[0, 5, 9], notes=notes, tracked=True)


def test_the_peak_is_grouped_in_every_way(show):
    page = show(tracked_model())
    assert page.text("#peak p") == "63.0 KiB is live at 5 ns, in 6 blocks."
    assert page.texts("#peak li")[:2] == ["temporaries 76%", "saved activations 19%"]
    assert page.texts("#peak th:first-child") == ["module", "line"]
    expected = {
        "module": ["net.layer.1 40.0", "net.layer.0 20.0", "net.head 3.0"],
        "line": ["model.py:7 60.0", "train.py:30 3.0"],
        "role": ["temporaries 48.0", "saved activations 12.0", "gradients 2.0", "parameters 1.0"],
        "pinner": [
            "(not pinned) 51.0",
            "model.py:7 8.0",
            "AddmmBackward0 in net.layer.0.down at model.py:7 4.0",
        ],
        "frame": [
            "main (train.py:30) 63.0",
            "forward (model.py:7) 60.0",
            "forward (linear.py:125) 28.0",
        ],
    }
    for by, wanted in expected.items():
        group_by(page, by)
        assert [row.partition(" KiB")[0] for row in rows(page, "peak table:first-child")] == wanted


def test_a_tree_opens_down_to_single_modules_and_frames(show):
    page = show(tracked_model())

    def names():
        return page.texts("#holders .name")

    assert names() == ["net", "net.layer", "net.layer.1", "net.layer.0", "net.head"]
    page.click("#holders [aria-expanded=false]")
    assert names()[4:6] == ["net.layer.0.up", "net.layer.0.down"] and not page.text("#matches")
    group_by(page, "stack")
    assert names() == ["main (train.py:30)", "forward (model.py:7)", "forward (linear.py:125)"]
    page.click(point(page, "plot.left + plot.width - 40", "toY(20 * 1024)"))
    assert page.texts("#details li") == names()[::-1]
    page.click("#details li button")
    assert page.text("#matches").startswith("forward (linear.py:125): 28.0 KiB in 3 blocks")


def test_a_stack_shows_libraries_frames_when_asked(show):
    timeline = tracked_model()
    inner = Frame("/lib/nn/functional.py", 9, "linear", True)
    timeline.names[2] = timeline.names[2]._replace(stack=(inner, *timeline.names[2].stack))
    page = show(timeline)
    page.click(point(page, "plot.left + plot.width - 40", "toY(20 * 1024)"))
    assert page.texts("#details li")[:2] == ["linear (functional.py:9)", "forward (model.py:7)"]
    page.click("#details .link")
    assert page.texts("#details li")[1] == "forward (linear.py:125)"


def test_the_floor_of_each_reset_is_explained_starting_with_the_costliest(show):
    a = Arena()
    with a.record() as rec:
        a.reset()
        a.alloc(512 * KIB)
        with a.pinned(a.alloc(KIB, "means"), "logger"):
            a.reset()
        told = a.report()
        kept = a.adopt(1024 * KIB, "table")
        a.reset()
        del kept
        a.reset()
        a.alloc(2 * KIB, "weights")
        a.mark_step_boundary()
        a.reset()
    page = show(rec)
    answers = {}
    for _ in range(5):
        answers[page.text("#floor .stepper span")] = page.text("#floor p")
        page.click("#floor [title^=Next]")
        assert page.text("#details p") == page.text("#floor p")
    assert next(iter(answers)) == "reset 2 of 5"
    assert answers["reset 2 of 5"] == (
        f"The floor is at {format_size(told.stats.floor)}, held up by 1.0 KiB of means, which is "
        f"pinned by logger. {format_size(told.floor.retained_bytes)} of dead blocks is retained "
        "under it."
    )
    assert "1.0 MiB of table, which is adopted" in answers["reset 3 of 5"]
    assert answers["reset 4 of 5"].startswith("No block survives")
    assert "2.0 KiB of weights, which is exempt from resets" in answers["reset 5 of 5"]


def test_every_floor_of_a_random_run_has_the_holder_that_a_report_gives(show):
    rng, blocks, arrays = random.Random(0), [], []
    a, reports = Arena(on_warning=lambda message: None), []
    with a.record() as rec:
        for _ in range(1500):
            recordings.random_call(a, rng, blocks, arrays)
            if a.epoch > len(reports):
                reports.append(a.report())
    holders = show(rec).js("data.resets.map((it) => rects.nbytes[explainFloor(it).holder])")
    assert len(holders) > 50 and holders == [it.floor and it.floor.nbytes for it in reports]


def test_a_floor_whose_block_has_gone_is_not_blamed_on_a_newer_one(show):
    a = Arena()
    with a.record() as rec:
        with a.pinned(old := a.alloc(64 * KIB, "old"), "logger"):
            a.reset()
        a.alloc(64 * KIB, "above")
        a.free(old)
        assert a.alloc(64 * KIB, "newer").offset == 0
    page = show(rec)

    def floor_at(tick):
        page.hover(point(page, f"xOfTick({tick}) + 30", "floorLineY(64 * 1024)"))
        return page.text("#tip p")

    assert "64.0 KiB of old, which was pinned by logger" in floor_at(5)
    assert "The block that held it up is gone" in floor_at(7)


def fragmented(a):
    blocks = [a.alloc(size * KIB, f"part{n}") for n, size in enumerate([300, 8, 300, 1, 300, 115])]
    a.pin(blocks[3], "logger")
    for block in blocks[0:5:2]:
        a.free(block)
    a.alloc(512 * KIB)


def retaining(a):
    a.alloc(900 * KIB)
    a.pin(a.alloc(24 * KIB))
    a.reset()
    a.alloc(512 * KIB)


REFUSALS = {
    fragmented: "A request for 512.0 KiB found 900.0 KiB free, but in pieces: the largest hole is "
    "300.0 KiB. It would fit without 1.0 KiB of part3, pinned by logger.",
    retaining: "A request for 512.0 KiB found only 100.0 KiB free, because 24.0 KiB is live and "
    "900.0 KiB is retained until the next reset.",
    lambda a: a.alloc(
        2048 * KIB
    ): "A request for 2.0 MiB is more than the whole capacity, 1.0 MiB.",
    lambda a: (a.alloc(512 * KIB), a.alloc(512 * KIB + 1)): "A request for 524,289 bytes found "
    "only 524,288 bytes free, because 512.0 KiB is live.",
}


@pytest.mark.parametrize("work", REFUSALS, ids=["pieces", "retained", "capacity", "by a byte"])
def test_a_refusal_is_explained(show, work):
    a = Arena("1MiB")
    with a.record() as rec, pytest.raises(ArenaExhausted):
        work(a)
    page = show(rec)
    assert page.text("#refusal p") == REFUSALS[work]
    page.click("#refusal header button")
    assert page.text("#details p") == REFUSALS[work]


def test_a_refusal_by_the_system_is_told_from_one_by_the_cap(show):
    refusals = [Refusal(1, 8 * KIB, KIB, KIB)]
    page = show(Timeline("", 2, [], {}, times=[0, 1, 2], refusals=refusals, capacity=64 * KIB))
    assert page.text("#refusal p").endswith("The system would not let the arena grow.")


def test_the_last_refusal_comes_first_and_the_others_are_a_step_away(show):
    a = Arena("1MiB")
    with a.record() as rec:
        for size in (2, 3):
            with suppress(ArenaExhausted):
                a.alloc(size << 20)
    page = show(rec)
    assert "for 3.0 MiB" in page.text("#refusal p")
    page.click("#refusal [title^=Previous]")
    assert "for 2.0 MiB" in page.text("#refusal p")


def test_all_four_answers_are_on_the_first_screen_and_lead_into_the_picture(show):
    page = show(recordings.story())
    assert len(page.texts("#answers h2")) == 4
    assert page.js("canvas.getBoundingClientRect().top + scrollY") < 500
    page.click("#floor tbody tr:last-child")
    assert page.js("view.moment === data.resets[0]") and extent(page)[1] < 0.5
    page.click("#peak header button")
    assert "the peak" in page.text("#moment") and extent(page) == [1, 1]


def test_a_plan_draws_with_its_own_figures(show):
    b, w = Builder(), Parameter(np.ones((8, 8), "float32"))
    step = b.build(ops.sum(ops.tanh(b.input("x") @ w) @ w)).compile(backward=True)
    step(np.ones((512, 8), "float32"))
    page = show(step.plan)
    assert page.texts("#answers h2") == ["What fills the peak?"]
    assert page.text("#peak p").startswith(
        f"{format_size(step.plan.lower_bound)} is live at launch"
    )
    page.hover(block_point(page, "x", PINNED))
    assert "saved for backward" in page.text("#tip") and "matmul" in page.text("#tip")


@pytest.mark.slow
def test_a_tracked_models_peak_agrees_with_the_report(show):
    torch = pytest.importorskip("torch")
    a, x = Arena(), torch.ones(512, 64)
    with a.use("torch"):
        body = torch.nn.Linear(64, 256)
    model = torch.nn.Sequential(body, torch.nn.GELU(), torch.nn.Linear(256, 8, bias=False))
    optimizer = torch.optim.Adam(model.parameters())
    with a.record() as rec, a.track(model):
        for _ in range(3):
            model(x).square().mean().backward()
            optimizer.step()
    page = show(rec)
    group_by(page, "role")
    expected = Counter()
    for share in a.report().peak.shares:
        expected[share.role] += 0 if share.outside else share.nbytes
    shown = {row.rsplit(" ", 2)[0] for row in rows(page, "holders")}
    assert shown == {f"{role} {format_size(size)}" for role, size in expected.items()}
    assert len(shown) == 5 and "outside the arena" in page.text("#coverage")
    assert page.text("#growth p").startswith("Nothing keeps growing")


def test_a_graphs_nodes_stand_for_modules(show):
    b, w = Builder(), Parameter(np.ones((8, 8), "float32"))
    g = b.build(ops.sum(ops.tanh(b.input("x") @ w)))
    with g.arena.record() as rec:
        g.forward(np.ones((512, 8), "float32"))
    page = show(rec)
    assert page.texts("#peak th")[0] == "module"
    assert {"matmul#0", "tanh#1"} <= set(page.texts("#peak .name"))
