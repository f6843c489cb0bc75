"""The picture and its controls, by mouse, keyboard and touch."""

import numpy as np
import pytest
from support import recordings
from support.browser import ALT, CONTROL, ENTER, ESCAPE, PHONE, RIGHT, SHIFT, TAB, line
from support.pages import (
    DEFERRED,
    LIVE,
    PINNED,
    RETAINED,
    block_point,
    box_of,
    colour_of,
    extent,
    group_by,
    mark_point,
    point,
    rows,
    search,
)
from support.recordings import KIB

from arena import Arena

pytestmark = pytest.mark.slow

WHOLE = [1, 1]


@pytest.fixture
def story(show):
    page = show(recordings.story())
    group_by(page, "label")
    return page


def middle(page, dx=0, dy=0):
    return point(page, f"plot.left + plot.width / 2 + {dx}", f"plot.top + plot.height / 2 + {dy}")


def test_each_state_has_its_legends_colour(story):
    swatches = story.js(
        """[...document.querySelectorAll("#legend .swatch")].slice(0, 4).map(
             (swatch) => getComputedStyle(swatch).backgroundColor.match(/\\d+/g).map(Number))"""
    )
    blocks = {"live": "spike", "pinned": "loss", "deferred": "loss", "retained": "scratch"}
    for state, (name, label) in enumerate(blocks.items()):
        nearest = np.abs(np.subtract(swatches, colour_of(story, label, state))).sum(axis=1).argmin()
        assert story.texts("#legend li")[nearest] == name


def test_a_click_gives_the_block_and_the_holders_of_that_moment(story):
    assert "the peak" in story.text("#moment") and "in burst" in story.text("#moment")
    peak = ["spike 512.0 KiB 57% 1", "scratch 256.0 KiB 29% 1", "loss 128.0 KiB 14% 1"]
    assert rows(story, "holders") == peak
    story.click(block_point(story, "loss", DEFERRED))
    assert rows(story, "holders") == ["(retained) 256.0 KiB 67% 1", "loss 128.0 KiB 33% 1"]
    assert "state deferred (1 pin)" in story.text("#details")
    assert story.texts("#details li")[0].startswith("story (recordings.py:")
    story.click("#to-peak")
    assert rows(story, "holders") == peak


def test_hover_gives_the_details(story):
    story.hover(block_point(story, "loss", PINNED))
    for text in (
        "128.0 KiB at offset 262,144",
        "pinned (1 pin)",
        "logger at recordings.py",
        "freed",
    ):
        assert text in story.text("#tip")
    story.hover(block_point(story, "scratch", LIVE))
    assert "killed by a reset" in story.text("#tip")
    story.hover(point(story, "spanBox(spans[0])[0] + 9", 8))
    assert story.text("#tip").startswith("burst thread MainThread")


@pytest.mark.parametrize("trace", [False, True])
def test_the_pin_that_still_stands_is_named(show, trace):
    a = Arena(trace=trace)
    with a.record() as rec:
        a.pin(loss := a.alloc(4096, "loss"), "logger")
        with a.pinned(loss, "plotter"):
            pass
        a.reset()
        a.alloc(64)
    page = show(rec)
    page.hover(point(page, "plot.left + plot.width - 9", "toY(2048)"))
    assert "held by logger" in page.text("#tip") and "plotter" not in page.text("#tip")
    assert "pinned by logger" in page.text("#floor")


@pytest.mark.parametrize("where", ["reset", "floor"])
def test_a_reset_and_the_floor_give_the_block_that_holds_it_up(show, where):
    a = Arena()
    with a.record() as rec:
        a.alloc(4096 * KIB, "below")
        a.pin(a.alloc(64, "tiny"), "logger")
        a.reset()
        a.alloc(4096 * KIB, "above")
    page = show(rec)
    on_floor = point(page, "plot.left + plot.width - 9", "floorLineY(4096 * 1024)")
    target = mark_point(page, "data.resets[0]") if where == "reset" else on_floor
    page.hover(target)
    assert "held up by 64 B of tiny, which is pinned by logger" in page.text("#tip")
    page.click(target)
    assert "size 64 B at offset 4,194,304" in page.text("#details")


def test_a_refusal_gives_its_size_the_free_bytes_and_the_largest_hole(story):
    story.hover(mark_point(story, "refusalTicks[0]"))
    assert "request 700.0 KiB free 640.0 KiB largest hole 640.0 KiB" in story.text("#tip")


def test_search_dims_the_rest(story):
    loss, spike = colour_of(story, "loss", PINNED), colour_of(story, "spike")
    assert search(story, "LOGG").startswith("128.0 KiB in 1 block at")
    assert colour_of(story, "loss", PINNED) == loss and colour_of(story, "spike") != spike
    story.press(ESCAPE)
    assert colour_of(story, "spike") == spike and not story.text("#matches")


def test_what_the_page_shows_is_found(show):
    a = Arena(trace=True)
    source = "def make():\n" + "\n" * 6 + "    a.pin(a.alloc(64, 'a  loss'), 'log')\n"
    source += "\n" * 71 + "a.alloc(128); make()"
    with a.record() as rec:
        exec(compile(source, "/home/me/project/leak.py", "exec"), {"a": a})
    page = show(rec)
    whole = ['"leak.py:8"', ' "leak.py:8" ', "\u201cleak.py:8\u201d", '"project/leak.py:8"']
    shown = ['"log at leak.py:8"', '"make (leak.py:8)"', "a loss from leak.py:8", '"a loss"']
    for query in (*whole, *shown, '"pinned"', '"make (le'):
        assert search(page, query).endswith("1 block, and at most 64 B at once."), query
    for query in ("leak.py:8 ", '"leak.py:80"'):  # line 80 is in the stacks of both
        assert search(page, query).startswith("192 B in 2 blocks"), query
    assert search(page, '"eak.py:8"') == "No block matches."


@pytest.fixture
def haystack(show):
    a = Arena()
    with a.record() as rec:
        a.alloc(1024 * KIB, "hay")
        for n in range(300):
            a.lease(
                64 + n if n in (100, 120) else 512 * KIB, "needle" if n in (100, 120) else "hay"
            )
    return show(rec)


def test_enter_frames_the_matches_and_then_goes_through_them(haystack):
    assert box_of(haystack, "needle")[3] < 1
    haystack.press(f"/needle{ENTER}")
    _, _, width, height = box_of(haystack, "needle")
    assert width > 10 and height > 100
    assert haystack.text("#matches").startswith("192 B in 1 block at")
    starts = []
    for holding in (None, None, SHIFT):
        haystack.press(ENTER, holding)
        starts.append(haystack.js("view.moment"))
        assert haystack.text("#details h3") == "needle"
    assert starts == [202, 242, 202]


def test_a_row_frames_its_blocks_and_gives_their_bytes_at_that_moment(haystack):
    haystack.click("#peak tbody tr")
    told = haystack.text("#matches")
    assert rows(haystack, "peak table:first-child") == ["hay 1.5 MiB 100%"]
    assert told.startswith("hay: 1.5 MiB in 2 blocks at")
    assert told.endswith("Over the whole run: 299 blocks, and at most 1.5 MiB at once.")
    haystack.press(f"/needle{ENTER}")
    haystack.click("#fit")
    haystack.click("#holders tbody tr:last-child")
    assert haystack.text("#matches").startswith("needle: 192 B in 1 block at")
    assert max(extent(haystack)) < 0.02


def test_the_keyboard_reaches_every_control(story):
    controls = (
        "[...document.querySelectorAll('button, select, #search, canvas, summary, :checked')]"
    )
    story.js(
        f"window.left = new Set({controls}.filter((it) => it.tabIndex >= 0 && it.offsetWidth))"
    )
    story.js("addEventListener('focusin', (event) => left.delete(event.target))")
    story.js("left.delete(document.activeElement)")
    wanted = story.js("left.size")
    assert wanted > 20
    story.press(TAB * wanted)
    assert story.js("[...left].map((it) => it.outerHTML)") == []


def test_rows_and_blocks_are_chosen_by_keyboard(story):
    story.press(RIGHT)
    assert story.texts("#peak th")[0] == "pinner"
    story.press(TAB * 3 + ENTER)
    assert story.text("#matches").startswith("logger at recordings.py") and extent(story) != WHOLE
    assert story.js("document.activeElement.ariaPressed") == "true"
    story.press(ENTER)
    assert extent(story) == WHOLE
    story.js("canvas.focus()")
    titles = []
    for key in "nnnp":
        story.press(key)
        titles.append(story.text("#details h3"))
    assert titles == ["scratch", "loss", "spike", "loss"]
    story.press(".")
    assert len(rows(story, "holders")) == 2 and "peak" not in story.text("#moment")


def test_zoom_by_drag_wheel_and_keys(story):
    story.drag(line(middle(story, -200, -60), middle(story, 300, 40)))
    assert max(extent(story)) < 0.6
    before = story.js("view.x[0]")
    story.drag(line(middle(story), middle(story, 90)), holding=SHIFT)
    assert story.js("view.x[0]") < before
    story.press("0+]")
    assert extent(story) == pytest.approx([0.5, 0.5])
    for key, axis in ((CONTROL, 0), (ALT, 1)):
        story.click("#fit")
        story.wheel(middle(story), -100, holding=key)
        story.wait_until(f"view.{'xy'[axis]}[0] > 0")
        assert extent(story)[1 - axis] == 1


def test_the_plain_wheel_scrolls_the_page(story):
    where = middle(story)
    before = story.js("scrollY")
    story.wheel(where, 100)
    story.wait_until(f"scrollY > {before}")
    assert extent(story) == WHOLE


@pytest.fixture
def phone(show):
    return show(recordings.story(), PHONE)


def test_a_tap_shows_the_details_on_the_screen(phone):
    phone.click(block_point(phone, "scratch", RETAINED), by="touch")
    assert "state retained" in phone.text("#details") and not phone.text("#tip")
    assert phone.js("document.querySelector('#details dl').getBoundingClientRect().bottom") < 844
    phone.click("#floor header button", by="touch")
    assert phone.text("#details h3").startswith("Reset 1")
    assert phone.js("canvas.getBoundingClientRect().bottom") <= 844


def test_two_fingers_zoom_and_one_pans(phone):
    fingers = [line(middle(phone, 30 * side), middle(phone, 60 * side)) for side in (-1, 1)]
    phone.drag(*fingers, by="touch")
    assert extent(phone) == pytest.approx([0.5, 1], abs=0.03)
    before = phone.js("view.x[0]")
    phone.drag(line(middle(phone), middle(phone, -60)), by="touch")
    assert phone.js("view.x[0]") > before and phone.js("view.subject") is None


def test_a_swipe_over_the_picture_scrolls_the_page(phone):
    path = line(middle(phone, dy=80), middle(phone, dy=-80))
    before = phone.js("scrollY")
    phone.js("addEventListener('touchmove', (event) => (window.taken ||= event.defaultPrevented))")
    phone.drag(path, by="touch")
    assert phone.js("[getComputedStyle(canvas).touchAction, window.taken]") == ["pan-y", False]
    assert extent(phone) == WHOLE
    if phone.driver.name != "firefox":  # where the touches that WebDriver makes scroll no page
        phone.wait_until(f"scrollY > {before}")


@pytest.mark.parametrize("how", ["back", "refresh"])
def test_the_controls_and_the_picture_agree_after_coming_back(show, how):
    page = show(recordings.story(), by_event=False)
    group_by(page, "label")
    page.js("byId('axis').focus()")
    page.press("by e")
    told = search(page, "loss")
    page.wait_until("history.state?.view.query === 'loss'")
    before = page.js("canvas.toDataURL()")
    if how == "back":
        page.driver.get("about:blank")
    getattr(page.driver, how)()
    page.settle()
    assert page.js("[byId('axis').value, byId('search').value]") == ["order", "loss"]
    assert (
        page.js("document.querySelector('input:checked').value")
        == page.texts("#holders th")[0]
        == "label"
    )
    assert page.text("#matches") == told and page.js("canvas.toDataURL()") == before


def test_a_file_that_was_written_again_starts_afresh(show, tmp_path):
    page = show(recordings.story())
    search(page, "loss")
    page.wait_until("history.state?.view.query === 'loss'")
    recordings.crowd(10).save(tmp_path / "page.html")
    page.driver.refresh()
    assert page.js("[byId('axis').value, byId('search').value]") == ["time", ""]
