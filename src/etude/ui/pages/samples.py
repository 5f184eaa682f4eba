"""The Samples tab, which shows what the model wrote, group by group, and how it was scored."""

from functools import partial
from itertools import islice
from typing import Any

import gradio as gr

from etude.config.algorithm import OfflineConfig
from etude.errors import UserError
from etude.ui import episodes
from etude.ui.library import Library, SeenRun
from etude.ui.views import QUIET, Visit, explaining, render, view

_LOGS = [("Training", "episodes"), ("Validation", "validation"), ("Generated tasks", "tasks")]
_GROUPS_A_PAGE = 12
_TASKS_A_PAGE = 60
_SECONDS_BETWEEN_LOOKS = 4
# Skip Gradio's checks, which would refuse a step typed past the slider's end, or the previous log's filter.
_AS_SENT: dict[str, Any] = QUIET | {"preprocess": False}


def samples_of(run: SeenRun, log: str, step: int, only: str = "All", search: str = "", page: int = 0) -> str:
    """Renders one page of samples, from the logged step that is nearest to `step`."""
    steps = episodes.logged_steps(run, log)
    if not steps:
        return render("no_samples.html", log=log)
    step = min(steps, key=lambda logged: abs(logged - step))
    shared = {"run": run, "step": step, "page": page, "shown_messages": episodes.shown_messages}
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


def controls_for(library: Library, visit: Visit, log: str, step: float | None, only: str) -> list[Any]:
    """Returns updates for the run dropdown, the filter and the step slider.

    A user who returns to the tab keeps their step, or moves to the log's new end if they were at its end.
    """
    names = library.names()
    visit.run = visit.run if visit.run in names else next(iter(names), None)
    steps = _steps(library, visit.run, log)
    before, visit.sampled = visit.sampled, (visit.run, log, steps[-1])
    if not before or before[:2] != (visit.run, log):
        step, only, visit.page, visit.followed = None, "All", 0, None
    elif step == before[2]:
        step = None
    value = steps[-1] if step is None else min(max(step, steps[0]), steps[-1])
    return [
        gr.update(choices=names, value=visit.run),
        gr.update(choices=episodes.filters_for(log), value=only),
        gr.update(value=value, **_ends(steps)),
    ]


def longer_slider(library: Library, visit: Visit) -> Any:
    """Extends the step slider to new steps. It moves the slider only when an empty log gets its first step."""
    if visit.sampled is None:
        return gr.skip()
    run, log, last = visit.sampled
    steps = _steps(library, run, log)
    if not last and steps[0]:
        visit.sampled = (run, log, steps[-1])
        return gr.update(value=steps[-1], **_ends(steps))
    return visit.if_changed(f"steps of {run, log}", gr.update(**_ends(steps)))


def _steps(library: Library, run: str | None, log: str) -> list[int]:
    try:
        return episodes.logged_steps(library.open(run), log) or [0]
    except UserError:
        return [0]


def _ends(steps: list[int]) -> dict[str, Any]:
    return {"minimum": steps[0], "maximum": max(steps[-1], steps[0] + 1)}


def samples_page(library: Library, visit: gr.State, tab: gr.Tab) -> None:
    with gr.Row():
        run = gr.Dropdown([], label="Run", scale=3, min_width=320, elem_id="samples-run")
        step = gr.Slider(0, 1, step=1, label="Step", elem_id="step", buttons=[], scale=4)
    with gr.Row():
        log = gr.Radio(_LOGS, value="episodes", label="From", scale=3, min_width=320, elem_id="samples-log")
        only = gr.Dropdown(list(episodes.FILTERS), value="All", label="Only", scale=2)
        search = gr.Textbox(label="Search", placeholder="prompts and replies", max_lines=1, scale=2)
    shown = view("samples")

    def set_controls(visit: Visit, which: str, at: float | None, kind: str) -> list[Any]:
        return controls_for(library, visit, which, at, kind)

    def choose_run(visit: Visit, which: str, at: float | None, kind: str, name: str) -> list[Any]:
        visit.run = name
        return set_controls(visit, which, at, kind)

    @explaining
    def draw(visit: Visit, which: str, at: float | None, kind: str, text: str) -> str:
        if visit.run is None:
            return render("no_samples.html", log=None)
        seen = library.open(visit.run)
        if visit.followed is not None:
            return render(
                "followed.html", run=seen, history=episodes.follow(seen, visit.followed), offline=_is_offline(seen)
            )
        return samples_of(seen, which, int(at or 0), kind, text.strip(), visit.page)

    def draw_anew(visit: Visit, *controls: Any) -> str:
        visit.page, visit.followed = 0, None
        return draw(visit, *controls)

    def click(visit: Visit, event: gr.EventData) -> None:
        visit.followed = event.task if event.action == "follow" else None
        visit.page = int(event.page) if event.action == "page" else visit.page

    gr.Timer(_SECONDS_BETWEEN_LOOKS).tick(partial(longer_slider, library), visit, step, **QUIET)
    controls, set_up = [visit, log, step, only, search], [run, only, step]
    reset = [  # a dropdown's `select` misses a choice by keyboard
        tab.select(set_controls, controls[:4], set_up, **_AS_SENT),
        log.input(set_controls, controls[:4], set_up, **_AS_SENT),
        run.input(choose_run, [*controls[:4], run], set_up, trigger_mode="always_last", **_AS_SENT),
    ]
    occasions: list[Any] = [step.change, only.change, search.change]
    for when in occasions:
        when(draw_anew, controls, shown, trigger_mode="always_last", **_AS_SENT)
    for event in (*reset, shown.select(click, visit, None, **QUIET)):
        event.then(draw, controls, shown, trigger_mode="always_last", **_AS_SENT)
