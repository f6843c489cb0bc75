"""The page as a file: safe with any text, honest about what it lacks, and fit for any screen."""

import pytest
from support import recordings
from support.browser import DESKTOP, ENTER, PHONE, browser
from support.pages import PINNED, block_point, group_by, rows, search
from support.processes import python

from arena import Arena, ArenaWarning, Label

pytestmark = pytest.mark.slow

MARKUP = "</script><!--<b id=made>&amp; /*DATA*/ /*SCRIPT*/ \"'\\ \u4e2d"


def test_labels_and_paths_stay_text(show):
    a = Arena(trace=True)
    with a.record() as rec, rec.span(MARKUP):
        label = Label(MARKUP, MARKUP)
        source = "a.pin(a.alloc(4096, label), label)"
        exec(compile(source, "<i id=made>.py", "exec"), {"a": a, "label": label})
        for odd in ("\ud800\0", "__proto__", "constructor"):
            a.alloc(64, odd)
        a.reset()
    timeline = rec.timeline()
    timeline.title, timeline.warning, timeline.coverage = MARKUP, MARKUP, [MARKUP]
    page = show(timeline)
    x, y = block_point(page, MARKUP, PINNED)
    page.click((x, y))
    page.hover((x, y - 2))
    for part in ("#tip", "#details", "#floor"):
        assert MARKUP in page.text(part) and "<i id=made>.py:1" in page.text(part)
    for part in ("#title", "#warning", "#coverage", "#moment", "#holders"):
        assert MARKUP in page.text(part)
    for by in page.js("groupingNames"):
        group_by(page, by)
        page.click("#holders tbody tr")
        assert page.js("byId('made')") is None
    assert MARKUP in page.js("byId('report').textContent")
    assert search(page, "__proto__").endswith("1 block, and at most 64 B at once.")


@pytest.mark.parametrize("name", ["javascript:alert(1).html", "a #b?c%20\\ \u4e2d.html"])
def test_a_link_leads_to_the_file_of_that_name(show, tmp_path, name):
    first, second = (recordings.story().timeline() for _ in range(2))
    first.links, second.title = [(MARKUP, name)], "second"
    second.save(tmp_path / name)
    page = show(first)
    assert page.text("#links a") == MARKUP
    page.driver.find_element("css selector", "#links a").click()
    assert page.driver.title == "second"


def test_the_pages_of_a_program_with_two_arenas_lead_to_each_other(tab, tmp_path):
    script = "import arena, numpy\nx = numpy.ones(1 << 20)\narena.Arena().alloc(4096, 'mine')"
    (tmp_path / "script.py").write_text(script)
    done = python("-m", "arena", "--report", "out.html", "script.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    tab.open((tmp_path / "out.html").as_uri())
    for peak in ("4.0 KiB", "8.0 MiB"):
        tab.driver.find_element("css selector", "#links a").click()
        assert tab.text("#peak p").startswith(peak) and tab.text("#coverage")


@pytest.mark.parametrize("earlier", [False, True])
def test_a_recording_in_which_nothing_happens_says_so_and_why(show, earlier):
    a = Arena()
    if earlier:
        a.alloc(64)
    with a.record() as rec:
        pass
    page = show(rec)
    assert "in this arena during the recording" in page.text("#empty")
    assert "with a.use()" in page.text("#empty") and bool(page.texts("#picture")) == earlier


def test_dropped_events_are_told(show):
    a = Arena()
    with a.record(max_events=10) as rec:
        for _ in range(15):
            a.lease(64)
    with pytest.warns(ArenaWarning):
        page = show(rec)
    assert "20 events" in page.text("#warning") and not page.text("#empty")


def test_100_000_blocks_are_answered_and_searched(show):
    page = show(recordings.crowd(100_000))
    assert "blocks 100,000" in page.text("#facts")
    assert rows(page, "growth") == ["loss pinned by logger +1.9 MiB"]
    page.press(f"/needle{ENTER}")
    assert "size 28.0 KiB" in page.text("#details")
    page.hover(block_point(page, "needle"))
    assert page.text("#tip h3") == "needle"


def long_names():
    a = Arena("1MiB", trace=True)
    with a.record() as rec, pytest.raises(MemoryError):
        while True:
            name = "bert.encoder.layer.11.attention.output.LayerNorm"
            a.pin(a.alloc(1 << 16, Label("attention_probabilities", name)), "x" * 200)
            a.reset()
    return rec


# The words of ordinary length, in names and sentences, that are split over two lines.
BROKEN_WORDS = """[...document.querySelectorAll("bdi")].flatMap((it) => [...it.childNodes])
  .flatMap((node) => [...node.textContent.matchAll(/\\w+/g)].filter((word) => {
    const range = new Range();
    range.setStart(node, word.index);
    range.setEnd(node, word.index + word[0].length);
    const tops = [...range.getClientRects()].filter((it) => it.width).map((it) => it.top);
    return word[0].length < 24 && new Set(tops).size > 1;
  }).map(String))"""


def contrast(*colours):
    """As WCAG defines it."""
    luminances = []
    for colour in colours:
        shares = [int(colour[at : at + 2], 16) / 255 for at in (1, 3, 5)]
        linear = [it / 12.92 if it <= 0.04045 else ((it + 0.055) / 1.055) ** 2.4 for it in shares]
        luminances.append(0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05)
    return max(luminances) / min(luminances)


def check_legible(page, dark):
    for by in ("module", "pinner", "stack"):
        group_by(page, by)
        assert page.js("document.documentElement.scrollWidth - document.body.offsetWidth") == 0
        assert len(page.texts("bdi")) > 10 and page.js(BROKEN_WORDS) == []

    fills = [f"state{n}" for n in range(4)] + [f"role{n}" for n in range(3)]
    texts = ["ink", "faint", "accent", "alarm", "floor"]
    names = [*fills, *texts, "caption", "plot"]
    colour = dict(zip(names, page.js("arguments[0].map((it) => plot.colour(`--${it}`))", names)))
    assert (contrast(colour["plot"], "#000000") < 2) == dark
    pairs = [("caption", fill) for fill in fills] + [(text, "plot") for text in texts]
    assert [(a, b) for a, b in pairs if contrast(colour[a], colour[b]) < 4.5] == []


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_light_page_is_legible(show, size):
    check_legible(show(long_names(), size), dark=False)


@pytest.mark.parametrize("name", ["chromium", "firefox"])
def test_the_dark_page_is_legible(tmp_path, name):
    long_names().save(tmp_path / "page.html")
    with browser(name, dark=True) as page:
        for size in (DESKTOP, PHONE):
            page.open((tmp_path / "page.html").as_uri(), size)
            check_legible(page, dark=True)
            assert page.js("complaints") == []
