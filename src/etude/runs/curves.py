"""Plots a whole run's metrics in one image."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from etude.runs.panels import panels
from etude.types import Metrics

_COLUMNS = 3


def draw_curves(lines: Sequence[Metrics], file: Path | BinaryIO) -> None:
    from matplotlib import rc_context

    with rc_context({"text.parse_math": False, "text.usetex": False}):  # a metric's name may hold the user's text
        _draw(lines, file)


def _draw(lines: Sequence[Metrics], file: Path | BinaryIO) -> None:
    from matplotlib.figure import Figure  # slow to import; and without pyplot, no window system is touched
    from matplotlib.ticker import MaxNLocator

    drawn = panels({name for line in lines for name in line})
    rows = max(1, math.ceil(len(drawn) / _COLUMNS))
    figure = Figure(figsize=(4.5 * _COLUMNS, 3 * rows))
    figure.subplots_adjust(left=0.06, right=0.98, top=1 - 0.12 / rows, bottom=0.16 / rows, hspace=0.45, wspace=0.22)
    for place, (title, names) in enumerate(drawn.items(), 1):
        axes = figure.add_subplot(rows, _COLUMNS, place)
        for name in names:
            if points := [(line["step"], line[name]) for line in lines if name in line]:
                marker = "o" if name.startswith("val/") or len(points) == 1 else None
                axes.plot(*zip(*points, strict=True), label=name, marker=marker, markersize=4, linewidth=1.5)
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if axes.lines:
            axes.legend(frameon=False, fontsize="small")
    figure.savefig(file, dpi=100, format="png")
