"""The chart of step times: one panel of bars for each workload."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from steps.race import Results, over_best_peer
from steps.report import Races, duration, has_one_step
from steps.workers import FRAMEWORKS, OLDER

COLORS = {"pinarena": "#0b6bcb", "pinarena-eager": "#8ab8e8"}
PEER_COLOR, INK, FAINT = "#b8bec6", "#1f2328", "#59636e"
COLUMNS = 3


def _panel(axes: Any, workload: str, results: Results, labelled: bool) -> None:
    results = {name: it for name, it in results.items() if name not in OLDER.values()}
    seconds = [result.seconds for result in results.values()]
    colors = [COLORS.get(name, PEER_COLOR) for name in results]
    bars = axes.barh([FRAMEWORKS[name].label for name in results], seconds, 0.7, color=colors)
    axes.bar_label(bars, list(map(duration, seconds)), padding=3, color=INK)
    axes.set_title(workload, loc="left", fontweight="bold", fontsize=11, color=INK)
    if "pinarena" in results and (ratio := over_best_peer(results["pinarena"], results)):
        gain = f"{ratio:.1f}x the best peer"
        axes.set_title(gain, loc="right", fontsize=9, color=COLORS["pinarena"])
    axes.set(xlim=(0, 1.3 * max(seconds)), xticks=[])
    axes.invert_yaxis()
    axes.tick_params(length=0, labelleft=labelled, labelcolor=INK)
    axes.spines[:].set_visible(False)


@contextmanager
def figure_at(path: Path, inches: tuple[float, float], title: str, footer: str) -> Iterator[Any]:
    """A figure to draw on, which is then saved."""
    # Text stays text, and the file is the same for the same figures.
    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": ""}):
        figure = Figure(inches, layout="constrained", facecolor="white")
        figure.get_layout_engine().set(hspace=0.1, wspace=0.08, w_pad=0.1, h_pad=0.1)
        yield figure
        figure.suptitle(title, x=0.01, ha="left", fontsize=13, fontweight="bold", color=INK)
        figure.supxlabel(footer, x=0.01, ha="left", fontsize=8, color=FAINT)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def draw(races: Races, machine: str, path: Path) -> None:
    names = [name for name in races if has_one_step(name)] or list(races)
    rows = -(-len(names) // COLUMNS)
    title = "Time for one float32 training step (shorter is better)"
    with figure_at(path, (9.6, 0.7 + 1.8 * rows), title, machine) as figure:
        for index, name in enumerate(names):
            axes = figure.add_subplot(rows, min(COLUMNS, len(names)), index + 1)
            _panel(axes, name, races[name], labelled=index % COLUMNS == 0)
