"""The Samples tab, which shows what the model wrote, group by group, and how it was scored."""

from collections.abc import Callable, Mapping
from itertools import islice

from markupsafe import Markup

from etude.errors import UserError
from etude.ui import episodes
from etude.ui.library import Library
from etude.ui.numbers import digits_for_range
from etude.ui.seen_run import SeenRun
from etude.ui.views import apology, explaining, render
from etude.ui.visits import Drawn, Request

_LOGS = {"episodes": "Training", "validation": "Validation", "tasks": "Generated tasks"}
_GROUPS_A_PAGE = 12
_TASKS_A_PAGE = 60
_SECONDS_BETWEEN_LOOKS = 3


@explaining
def samples_of(run: SeenRun, log: str, step: int, only: str = "All", search: str = "", page: int = 0) -> Markup:
    shared = {"run": run, "step": step, "page": page, "search": search}
    if log == "tasks":
        start = page * _TASKS_A_PAGE
        rows = list(islice(episodes.made_tasks(run, step, search), start, start + _TASKS_A_PAGE + 1))
        more = len(rows) > _TASKS_A_PAGE
        return render("made_tasks.html", rows=rows[:_TASKS_A_PAGE], more=more, pieces=episodes.task_pieces, **shared)
    groups, total = episodes.chosen_groups(run, log, step, only, search)
    rest = groups[page * _GROUPS_A_PAGE :]
    return render(
        "groups.html",
        groups=rest[:_GROUPS_A_PAGE],
        more=len(rest) > _GROUPS_A_PAGE,
        count=len(groups),
        total=total,
        held_out=log == "validation",
        digits=digits_for_range(reward for group in groups for reward in group.rewards),
        **shared,
    )


@explaining
def _followed(run: SeenRun, task: str) -> Markup:
    history = episodes.follow(run, task)
    digits = digits_for_range(group.measure for _, group in history)
    return render("followed.html", run=run, history=history, digits=digits)


class SamplesTab:
    def __init__(self, library: Library) -> None:
        self._library = library
        self.actions: Mapping[str, Callable[[Request], None]] = {}

    def draw(self, request: Request) -> Drawn:
        names, place = self._library.names(), request.place
        if not names:
            return Drawn(render("no_samples.html", log=None))
        run = self._library.open(place["run"] if place.get("run") in names else names[0])
        log = place["log"] if place.get("log") in _LOGS else "episodes"
        if place.get("of", f"{log}:{run.name}") != f"{log}:{run.name}":  # these were chosen for another run or log
            for key in ("step", "seen", "nth", "only", "page", "task"):
                place.pop(key, None)
        place |= {"run": run.name, "of": f"{log}:{run.name}"}
        filters = episodes.filters_for(log, run.has_reward)
        only, search = place["only"] if place.get("only") in filters else "All", request.typed.get("search", "").strip()
        try:
            steps, shown = episodes.logged_steps(run, log), render("no_samples.html", log=log)
        except UserError as error:
            steps, shown = [], apology(error)
        step = _step_in(place, steps)
        if step is not None:
            page = _whole_number(place.get("page")) or 0
            shown = _followed(run, place["task"]) if "task" in place else samples_of(run, log, step, only, search, page)
        html = render(
            "samples.html",
            names=names,
            run=run,
            logs=_LOGS,
            log=log,
            steps=steps,
            step=step,
            filters=filters,
            only=only,
            shown=shown,
        )
        return Drawn(html, _SECONDS_BETWEEN_LOOKS)


def _step_in(place: dict[str, str], steps: list[int]) -> int | None:
    """Returns the logged step that is nearest to the one asked for, and notes it in the place.

    The slider gives `nth`, an index into the steps. If the user has chosen no `step`, it is the last at the time when
    the tab was opened. That is kept as `seen`, so that new steps do not move the reader.
    """
    if not steps:
        return None
    if (nth := _whole_number(place.pop("nth", None))) is not None:
        place["step"] = str(steps[min(nth, len(steps) - 1)])
    key = "step" if _whole_number(place.get("step")) is not None else "seen"
    wanted = _whole_number(place.get(key))
    step = steps[-1] if wanted is None else min(steps, key=lambda logged: abs(logged - wanted))
    place[key] = str(step)
    return step


def _whole_number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 19 else None
