"""One picture of a whole run."""

from collections.abc import Sequence
from pathlib import Path

from etude.types import Metrics

_PANELS = {
    "Reward": ("reward/mean", "val/reward"),
    "Reply length, in tokens": ("reply/length", "val/length"),
    "Share of groups and replies": ("groups/informative", "reply/cut_off"),
    "Entropy and KL, in nats a token": ("entropy", "kl"),
    "Learning rate": ("lr",),
    "Gradient norm": ("grad_norm",),
}


def draw_curves(lines: Sequence[Metrics], file: Path) -> None:
    from matplotlib.figure import Figure  # slow to import; and without pyplot, no window system is touched
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(12, 6))
    figure.subplots_adjust(left=0.05, right=0.98, top=0.94, bottom=0.08, hspace=0.35, wspace=0.22)
    for axes, (title, names) in zip(figure.subplots(2, 3).flat, _PANELS.items(), strict=True):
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
