"""Samples: what the model wrote, group by group, and how it was judged."""

from itertools import islice
from typing import Any

import gradio as gr

from etude.config.algorithm import OfflineConfig
from etude.errors import UserError
from etude.ui import episodes
from etude.ui.library import Library, SeenRun
from etude.ui.views import QUIET, Visit, explaining, render, view

_LOGS = [("Training", "episodes"), ("Validation", "validation"), ("Made tasks", "tasks")]
_GROUPS_A_PAGE = 12
_TASKS_A_PAGE = 60


def samples_of(run: SeenRun, log: str, step: int, only: str = "All", search: str = "", page: int = 0) -> str:
    """At the logged step that is nearest to `step`."""
    steps = episodes.logged_steps(run, log)
    if not steps:
        return render("no_samples.html", log=log)
    step = min(steps, key=lambda logged: abs(logged - step))
    shared = {"run": run, "step": step, "page": page, "as_messages": episodes.as_messages}
    if log == "tasks":
        start = page * _TASKS_A_PAGE
        rows = list(islice(episodes.made_tasks(run, step, search), start, start + _TASKS_A_PAGE + 1))
        return render("made_tasks.html", rows=rows[:_TASKS_A_PAGE], more=len(rows) > _TASKS_A_PAGE, **shared)
    groups, total = episodes.chosen_groups(run, log, step, only, search)
    rest = groups[page * _GROUPS_A_PAGE :]
    return render(
        "groups.html",
        groups=rest[:_GROUPS_A_PAGE],
        more=len(rest) > _GROUPS_A_PAGE,
        count=len(groups),
        total=total,
        held_out=log == "validation",
        offline=_is_offline(run),
        **shared,
    )


def _is_offline(run: SeenRun) -> bool:
    return run.config is not None and isinstance(run.config.algorithm, OfflineConfig)


def samples_page(library: Library, visit: gr.State, tab: gr.Tab) -> None:
    with gr.Row():
        run = gr.Dropdown([], label="Run", scale=2, elem_id="samples-run")
        log = gr.Radio(_LOGS, value="episodes", label="From", scale=0, min_width=400)
        only = gr.Dropdown(list(episodes.FILTERS), value="All", label="Only", scale=2)
        search = gr.Textbox(label="Search", placeholder="prompts and replies", scale=2)
        step = gr.Slider(0, 1, step=1, label="Step", elem_id="step", buttons=[], scale=3)
    shown = view("samples")

    def set_controls(own: Visit, which: str) -> list[Any]:
        names = library.names()
        own.run = own.run if own.run in names else next(iter(names), None)
        try:
            steps = episodes.logged_steps(library.open(own.run), which) or [0]
        except UserError:
            steps = [0]
        return [
            gr.update(choices=names, value=own.run),
            gr.update(choices=episodes.filters_for(which), value="All"),
            gr.update(minimum=steps[0], maximum=max(steps[-1], steps[0] + 1), value=steps[-1]),
        ]

    def choose_run(own: Visit, which: str, name: str) -> list[Any]:
        own.run = name
        return set_controls(own, which)

    @explaining
    def draw(own: Visit, which: str, at: float | None, kind: str, text: str) -> str:
        if own.run is None:
            return render("no_samples.html", log=None)
        seen = library.open(own.run)
        if own.followed is not None:
            return render(
                "followed.html", run=seen, history=episodes.follow(seen, own.followed), offline=_is_offline(seen)
            )
        return samples_of(seen, which, int(at or 0), kind, text.strip(), own.page)

    def draw_anew(own: Visit, *controls: Any) -> str:
        own.page, own.followed = 0, None
        return draw(own, *controls)

    def click(own: Visit, event: gr.EventData) -> None:
        own.followed = event.task if event.action == "follow" else None
        own.page = int(event.page) if event.action == "page" else own.page

    controls, set_up = [visit, log, step, only, search], [run, only, step]
    reset = [
        tab.select(set_controls, [visit, log], set_up, **QUIET),
        log.input(set_controls, [visit, log], set_up, **QUIET),
        run.select(choose_run, [visit, log, run], set_up, **QUIET),
    ]
    occasions: list[Any] = [step.change, only.change, search.change, *(event.then for event in reset)]
    for when in occasions:
        when(draw_anew, controls, shown, trigger_mode="always_last", **QUIET)
    shown.select(click, visit, None, **QUIET).then(draw, controls, shown, **QUIET)
