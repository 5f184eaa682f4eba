"""Lays curves out for the chart template, in a box of WIDTH by HEIGHT."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from etude.runs.panels import panels
from etude.ui.numbers import digits_for_range, digits_to_tell_apart, number
from etude.ui.series import Curve

WIDTH, HEIGHT = 340, 130
_MOST_POINTS = 200
_MOST_DOTS = 30
_MOST_LINES = 12
_MOST_HINTS = 40
_NARROW = 0.1
"""An axis of scores leaves out 0 if they vary by less than this share of their size, since they would look flat."""
_SCORES = ("reward/", "val/reward", "val/source/", "score/", "loss", "val/loss")


@dataclass(frozen=True)
class Line:
    run: str
    metric: str
    colour: int
    style: int
    points: list[tuple[float, float]]
    dotted: bool
    last: float

    @property
    def label(self) -> str:
        return f"{self.run}: {self.metric}" if self.run else self.metric


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    left_out: int
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    hints: list[tuple[float, float, str]]
    """The tooltips: for each, the x range in which it shows, and its text."""
    digits: int
    """How many significant digits the chart's values are written with."""


def charts(runs: Mapping[str, Mapping[str, Curve]]) -> list[Chart]:
    """Lays out a chart for each panel of metrics.

    With one run, each metric has a colour. With several, each run has a colour and each metric a dash style.
    """
    drawn = []
    for title, names in panels({name for curves in runs.values() for name in curves}).items():
        chosen = [
            (run, name, index, style, _whole(series, name))
            if len(runs) > 1
            else ("", name, style, 0, _whole(series, name))
            for style, name in enumerate(names)  # metrics outermost, so that a full chart drops a metric, not a run
            for index, (run, series) in enumerate(runs.items())
            if name in series
        ]
        drawn.append(_chart(title, chosen[:_MOST_LINES], left_out=max(0, len(chosen) - _MOST_LINES)))
    return drawn


def thinned(curve: Curve) -> Curve:
    """Returns a curve with too many points as the means of equal stretches, and any other curve as it is."""
    count = curve.shape[1]
    if count <= _MOST_POINTS:
        return curve
    starts = np.linspace(0, count, _MOST_POINTS, endpoint=False).astype(int)
    means: Curve = np.add.reduceat(curve, starts, axis=1) / np.diff([*starts, count])
    return means


def _whole(curves: Mapping[str, Curve], name: str) -> Curve:
    """Returns a metric's curve, with the zeros that a run leaves out of its counts."""
    if not name.startswith(("reply/unscored", "tools/")) or "entropy" not in curves:
        return curves[name]
    steps, counts = curves["entropy"][0], dict(zip(*curves[name], strict=True))
    return np.array([steps, [counts.get(step, 0.0) for step in steps]])


def _chart(title: str, chosen: Sequence[tuple[str, str, int, int, Curve]], left_out: int) -> Chart:
    shown = [thinned(curve) for *_, curve in chosen]
    end = max(1.0, *(curve[0, -1] for *_, curve in chosen))
    low, high = min(curve[1].min() for curve in shown), max(curve[1].max() for curve in shown)
    is_narrow = chosen[0][1].startswith(_SCORES) and 1e-9 < (high - low) / max(abs(low), abs(high), 1e-300) < _NARROW
    levels = _ticks(low, high) if is_narrow else _ticks(min(0.0, low), max(0.0, high))
    digits = digits_to_tell_apart(levels, digits_for_range([low, high]) if is_narrow else 3)

    def x(step: float) -> float:
        return round(float(step / end * WIDTH), 1)

    def y(value: float) -> float:
        return round(float((levels[-1] - value) / (levels[-1] - levels[0]) * HEIGHT), 1)

    lines = [
        Line(
            run, name, colour, style, [(x(a), y(b)) for a, b in points.T], _is_sparse(points, name), float(whole[1, -1])
        )
        for (run, name, colour, style, whole), points in zip(chosen, shown, strict=True)
    ]
    steps = np.unique(np.concatenate([curve[0] for curve in shown]))
    steps = steps[:: math.ceil(len(steps) / _MOST_HINTS)]
    edges = [0, *(steps[1:] + steps[:-1]) / 2, end]
    hints = []
    for step, start, stop in zip(steps, edges, edges[1:], strict=False):
        near = [
            (line.label, points[:, np.abs(points[0] - step).argmin()])
            for line, points in zip(lines, shown, strict=True)
        ]
        values = [f"{label}  {number(point[1], digits)}" for label, point in near if start <= point[0] <= stop]
        hints.append((x(start), x(stop), "\n".join([f"step {step:,.0f}", *values])))
    x_ticks = [(x(step), number(step)) for step in _ticks(0, end) if step <= end and step == int(step)]
    return Chart(
        title, lines, left_out, x_ticks, [(y(level), number(level, digits)) for level in levels], hints, digits
    )


def _is_sparse(curve: Curve, metric: str) -> bool:
    return curve.shape[1] == 1 or (metric.startswith("val/") and curve.shape[1] <= _MOST_DOTS)


def _ticks(low: float, high: float) -> list[float]:
    """Returns round tick values that cover the range from `low` to `high`."""
    rough = max(high - low, 1e-300) / 5 if high > low else 0.2
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(size * power for size in (1, 2, 5, 10) if size * power >= rough * 0.999)
    first = math.floor(low / gap + 1e-9)
    last = max(first + 1, math.ceil(high / gap - 1e-9))
    return [index * gap for index in range(first, last + 1)]
