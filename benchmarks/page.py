"""How fast the memory page is with 100,000 blocks, in headless Chromium and Firefox. Prints a
Markdown table of medians. It needs what the page's tests need."""

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tables import print_table

from arena import format_size
from arena.diagnostics.history import BlockState, Ending, Rectangle
from arena.diagnostics.sites import Frame, Origin
from arena.diagnostics.timeline import Timeline

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
browsers, recordings = map(importlib.import_module, ("support.browser", "support.recordings"))

# Each runs with `n` from 0 up, so that no turn repeats the one before.
ACTIONS = {
    "frame": "show(scaled(wholeX(), 1 - n / 100), wholeY()), draw()",
    "hover": "showTip(subjectAt(150 + 60 * n, plot.top + plot.height - 9, 3), 150, 150)",
    "click": "chooseSubject(['moment', peakTick - n - 1]), draw()",
    "search": "search(`layer${n}`), draw()",
    "regroup": "update({ by: groupingNames.at(-1 - (n % 2)), moment: peakTick - 99 - n }), draw()",
}
TIMED = """(() => {{
  const [n, start] = [arguments[0], performance.now()];
  {action};
  document.body.offsetHeight;
  return performance.now() - start;
}})()"""


def all_alive(blocks: int) -> Timeline:
    """The hardest case: no block is freed, and every fifth has a stack of 40 frames of its own."""
    names = {}
    for n in range(blocks // 5):
        lines = (n % 200, n // 200, *range(38))
        stack = tuple(
            Frame(f"/src/f{at}.py", line, "forward", False) for at, line in enumerate(lines)
        )
        names[n] = Origin(f"layer{n}", stack[0].site, stack, f"net.{n // 200}.{n % 200}")
    live, end = BlockState.LIVE, Ending.OUTLASTED
    rectangles = [
        Rectangle(n, n, blocks, 1024 * n, 1024, live, n % len(names), 0, 0, end)
        for n in range(blocks)
    ]
    return Timeline("All alive", blocks, rectangles, names, times=[*range(0, 99 * blocks + 1, 99)])


def measure(name: str, path: Path, turns: int) -> list[float]:
    """Milliseconds to load, and then for each action."""
    with browsers.browser(name) as tab:
        loads = []
        for _ in range(3):
            tab.open("about:blank")
            tab.open(path.as_uri())
            loads.append(tab.js("performance.getEntriesByType('navigation')[0].duration"))
        timed = (TIMED.format(action=action) for action in ACTIONS.values())
        times = [loads, *([tab.js(script, n) for n in range(turns)] for script in timed)]
    return [statistics.median(it) for it in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=100_000)
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for title, make in (("steps", recordings.crowd), ("all alive", all_alive)):
            source, path = make(options.blocks), Path(folder, "page.html")
            start = time.perf_counter()
            source.save(path)
            saved = [format_size(path.stat().st_size), f"{time.perf_counter() - start:.1f} s"]
            for name in ("chromium", "firefox"):
                times = measure(name, path, options.turns)
                rows.append([f"{title}, {name}", *saved, *(f"{it:.0f} ms" for it in times)])
    print_table(f"{options.blocks:,} blocks", ["", "file", "save", "load", *ACTIONS], rows)


if __name__ == "__main__":
    main()
