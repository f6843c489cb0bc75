"""The page, in a real browser with no network."""

import numpy as np
import pytest
from support.browser import chromium

from arena import Arena, ArenaWarning, format_size
from graph import Builder, Parameter, ops

KIB = 1 << 10
# The canvas position of a point in a rectangle, and the colour there.
PROBE = """([label, state]) => {
  const i = rects.name.findIndex((name, i) => labelOf(name) === label && rects.state[i] === state);
  const [left, top, width, height] = boxOf(i);
  const [x, y] = [left + 0.9 * width, top + 0.8 * height].map(Math.floor);
  return { x, y, colour: [...pen.getImageData(x, y, 1, 1).data].slice(0, 3) };
}"""


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1200, "height": 900}, offline=True)
        heard = []
        page.on("pageerror", lambda error: heard.append(error))
        page.on("console", lambda message: heard.append(message.text))
        page.on("request", lambda request: heard.append(request.url))
        yield page, heard


@pytest.fixture
def show(tab, tmp_path):
    """Opens a page, which must then make no error and ask for nothing but itself."""
    (page, heard), path = tab, tmp_path / "page.html"
    heard.clear()

    def show(source):
        source.save(path)
        page.goto(path.as_uri())
        return page

    yield show
    assert heard == [path.as_uri()]


def settle(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def rows(page):
    return [row.split() for row in page.locator("#holders tr").all_inner_texts()]


def at(page, label, state):
    probe = page.evaluate(PROBE, [label, state])
    return {"x": probe["x"], "y": probe["y"]}


@pytest.fixture
def story(show):
    a = Arena(trace=True)
    with a.record() as rec:
        a.alloc(256 * KIB, "scratch")
        loss = a.alloc(128 * KIB, "loss")
        a.pin(loss, "logger")
        with rec.span("burst"):
            a.free(a.alloc(512 * KIB, "spike"))
        a.reset()
        a.free(loss)
        a.unpin(loss)
    page = show(rec)
    page.select_option("#axis", "order")
    settle(page)
    return page


def test_each_state_has_its_legends_colour(story):
    swatches = story.evaluate(
        """[...document.querySelectorAll("#legend .swatch")].slice(0, 4).map(
             (swatch) => getComputedStyle(swatch).backgroundColor.match(/\\d+/g).map(Number))"""
    )
    for state, label in enumerate(["spike", "loss", "loss", "scratch"]):
        colour = story.evaluate(PROBE, [label, state])["colour"]
        assert np.abs(np.subtract(swatches, colour)).sum(axis=1).argmin() == state


def test_the_holders_are_those_of_the_peak_or_of_a_click(story):
    assert "peak" in story.inner_text("#moment") and "in burst" in story.inner_text("#moment")
    assert [row[:5] for row in rows(story)] == [
        ["512.0", "KiB", "1", "spike", "live"],
        ["256.0", "KiB", "1", "scratch", "live"],
        ["128.0", "KiB", "1", "loss", "pinned"],
    ]
    story.click("#picture", position=at(story, "loss", 2))
    assert [row[3:5] for row in rows(story)] == [["scratch", "retained"], ["loss", "deferred"]]
    story.click("#to-peak")
    assert len(rows(story)) == 3


def test_hover_gives_the_details(story):
    story.hover("#picture", position=at(story, "loss", 1))
    tip = story.inner_text("#tip")
    for text in ("128.0 KiB at offset 262,144", "pinned (1 pin)", "logger at", __file__, "freed"):
        assert text in tip
    story.hover("#picture", position=at(story, "scratch", 0))
    assert "killed by a reset" in story.inner_text("#tip")


def test_search_dims_the_rest(story):
    def colours():
        settle(story)
        return [story.evaluate(PROBE, it)["colour"] for it in (["loss", 1], ["spike", 0])]

    loss, spike = colours()
    story.fill("#search", "LOGG")
    assert story.inner_text("#matches") == "1 block, 128.0 KiB"
    assert colours()[0] == loss and colours()[1] != spike
    story.click("#holders tr")
    assert story.input_value("#search") == '"spike"' and colours()[1] == spike


def test_zoom_by_drag_wheel_and_keys(story):
    def extent():
        settle(story)
        return story.evaluate("[view.x[1] - view.x[0], view.y[1] - view.y[0]]")

    whole = extent()
    story.mouse.move(300, 250)
    story.mouse.down()
    story.mouse.move(1000, 350)
    story.mouse.up()
    assert np.less(extent(), whole).all()
    story.keyboard.press("0")
    assert extent() == whole
    story.mouse.wheel(0, -200)
    story.wait_for_function(f"() => view.x[1] - view.x[0] < {whole[0]}")
    story.click("#fit")
    assert extent() == whole


def test_labels_and_paths_stay_text(show):
    label = "</script><!--<b id=made>&amp; /*DATA*/ /*SCRIPT*/ \"'\\ \u4e2d"
    a = Arena(trace=True)
    with a.record() as rec, rec.span(label):
        exec(compile("a.pin(a.alloc(4096, label), label)", "<i id=made>.py", "exec"))
        a.alloc(64, "\ud800\0")
    page = show(rec)
    page.select_option("#axis", "order")
    settle(page)
    page.hover("#picture", position=at(page, label, 1))
    for part in ("#holders", "#tip"):
        assert label in page.inner_text(part) and "<i id=made>.py:1" in page.inner_text(part)
    assert label in page.text_content("#report") and page.locator("#made").count() == 0


def test_an_empty_recording_draws(show):
    with Arena().record() as rec:
        pass
    page = show(rec)
    page.click("#picture")
    assert "0 B live" in page.inner_text("#moment") and not page.is_visible("#warning")


def test_100_000_blocks_can_be_searched_and_dropped_events_are_told(show):
    a = Arena()
    with a.record(max_events=200_000) as rec:
        for n in range(100_010):
            a.lease(64 * (1 + n % 50), "needle" if n == 77_777 else "hay")
    with pytest.warns(ArenaWarning):
        page = show(rec)
    assert "100,000" in page.inner_text("#facts") and "20 events" in page.inner_text("#warning")
    page.fill("#search", "needle")
    assert page.inner_text("#matches") == "1 block, 1.8 KiB"


def test_a_plan_draws_with_its_own_figures(show):
    b, w = Builder(), Parameter(np.ones((8, 8), "float32"))
    step = b.build(ops.sum(ops.tanh(b.input("x") @ w) @ w)).compile(backward=True)
    step(np.ones((512, 8), "float32"))
    page = show(step.plan)
    assert f"{format_size(step.plan.lower_bound)} live" in page.inner_text("#moment")
    page.hover("#picture", position=at(page, "x", 1))
    assert "saved for backward" in page.inner_text("#tip") and "matmul" in page.inner_text("#tip")
