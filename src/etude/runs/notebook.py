"""Shows a run's progress and curves in a notebook, in one output that is drawn again in place."""

import base64
import html
import io
import logging
import sys
from collections.abc import Sequence
from time import monotonic

from etude.runs.curves import draw_curves
from etude.runs.display import step_summary
from etude.runs.pace import Pace
from etude.types import Metrics

log = logging.getLogger("etude")

_DRAWN = ("step", "reward/mean", "val/reward", "loss", "val/loss", "teacher/kl", "reply/length", "entropy")
_SHARE_OF_TIME = 0.05
"""Drawing the curves may take this share of the run's time."""


def in_a_notebook() -> bool:
    """True in a Jupyter kernel. IPython is not imported to tell."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


class NotebookDisplay:
    def __init__(self, earlier: Sequence[Metrics], step: int, steps: int, eval_every: int) -> None:
        from IPython.display import display

        self._lines = [_drawn_part(line) for line in earlier]
        self._step, self._steps, self._pace = step, steps, Pace(steps, eval_every)
        self._progress, self._held_out, self._curves, self._next_drawing = "starting", "", "", 0.0
        self._output = display(self._content(), raw=True, display_id=True)  # type: ignore[no-untyped-call]

    def log(self, line: Metrics) -> None:
        self._lines.append(_drawn_part(line))
        self._pace.observe(line)
        self._step = int(line["step"])
        if self._step:
            self._progress = f"{step_summary(line)}  {line['time/step']:.1f} s a step  {self._pace.left} left"
        for name in ("reward", "loss"):
            if f"val/{name}" in line:
                self._held_out = f"  held-out {name} {line[f'val/{name}']:.3f} at step {self._step}"
        self._show(draw=monotonic() >= self._next_drawing)

    def close(self) -> None:
        self._show(draw=True)

    def _show(self, *, draw: bool) -> None:
        if draw and len(self._lines) > 1:
            started, image = monotonic(), io.BytesIO()
            try:
                draw_curves(self._lines, image)
                self._curves = (
                    f'<img alt="Curves" src="data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}">'
                )
            except Exception as error:  # a failed plot must not fail the run
                log.warning(f"The curves were not drawn: {error}")
            self._next_drawing = started + (monotonic() - started) / _SHARE_OF_TIME
        self._output.update(self._content(), raw=True)

    def _content(self) -> dict[str, str]:
        text = f"step {self._step}/{self._steps}  {self._progress}{self._held_out}"
        bar = f'<progress value="{self._step}" max="{self._steps}"></progress>'
        line = f'<p style="white-space: pre-wrap">{bar} {html.escape(text)}</p>'
        return {"text/plain": text, "text/html": line + self._curves}


def _drawn_part(line: Metrics) -> Metrics:
    return {name: line[name] for name in _DRAWN if name in line}
