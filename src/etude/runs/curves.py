"""One picture of a whole run."""

import math
from collections.abc import Sequence
from pathlib import Path

from etude.types import Metrics

_PANELS = {
    "Reward": ("reward/mean", "val/reward"),
    "Offline loss": ("loss", "val/loss"),
    "Pair accuracy": ("accuracy", "val/accuracy"),
    "Scores": ("score/chosen", "score/rejected"),
    "Critic": ("value/explained_variance", "value/loss"),
    "Reply length, in tokens": ("reply/length", "val/length"),
    "Share of groups and replies": ("groups/informative", "reply/cut_off"),
    "Entropy and KL, in nats": ("entropy", "kl"),
    "Learning rate": ("lr",),
    "Gradient norm": ("grad_norm",),
}


def draw_curves(lines: Sequence[Metrics], file: Path) -> None:
    from matplotlib.figure import Figure  # slow to import; and without pyplot, no window system is touched
    from matplotlib.ticker import MaxNLocator

    measured = {name for line in lines for name in line}
    if "entropy" in measured:  # a policy gradient's loss says nothing of progress
        measured.discard("loss")
    panels = {title: names for title, names in _PANELS.items() if not measured.isdisjoint(names)}
    columns = max(1, math.ceil(len(panels) / 2))
    figure = Figure(figsize=(4 * columns, 6))
    figure.subplots_adjust(left=0.06, right=0.98, top=0.94, bottom=0.08, hspace=0.35, wspace=0.22)
    for place, (title, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(2, columns, place)
        for name in names:
            if points := [(line["step"], line[name]) for line in lines if name in line]:
                marker = "o" if name.startswith("val/") or len(points) == 1 else None
                axes.plot(*zip(*points, strict=True), label=name, marker=marker, markersize=4, linewidth=1.5)
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if axes.lines:
            axes.legend(frameon=False)
    figure.savefig(file, dpi=100)
