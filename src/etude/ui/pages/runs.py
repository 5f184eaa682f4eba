"""The Runs tab: the list of runs, their charts, and the buttons that stop, resume and export one."""

from collections.abc import Mapping, Sequence

from markupsafe import Markup

from etude.ui import exports, form, remarks
from etude.ui.charts import HEIGHT, WIDTH, charts
from etude.ui.library import Library
from etude.ui.resuming import Resumptions, proposed_end
from etude.ui.saved import choices_of
from etude.ui.seen_run import SeenRun
from etude.ui.series import read_curves
from etude.ui.views import explaining, explanation, render
from etude.ui.visits import Drawn, Request
from etude.ui.wording import for_the_page


def differences(runs: Sequence[SeenRun]) -> dict[str, list[str]]:
    """Maps each setting that differs between the runs to its text in each. A run that lacks it gets ''."""
    texts = [form.all_texts(run.config) if run.config else {} for run in runs]
    keys = dict.fromkeys(key for run_texts in texts for key in run_texts if key != "run.dir")
    rows = {key: [run_texts.get(key, "") for run_texts in texts] for key in keys}
    changed = {key for run in runs if run.config for key in form.changed_texts(run.config)}
    return {key: row for key, row in rows.items() if len(set(row)) > 1 and (all(row) or key in changed)}


@explaining
def charts_of(runs: Sequence[SeenRun]) -> Markup:
    drawn = charts({run.name: read_curves(run.file("metrics.jsonl")) for run in runs})
    differing = differences(runs) if len(runs) > 1 else {}
    return render("charts.html", charts=drawn, runs=runs, differences=differing, width=WIDTH, height=HEIGHT)


class RunsTab:
    def __init__(self, library: Library) -> None:
        self._library, self._exports, self._resumptions = library, exports.Exports(), Resumptions(library)
        self.actions = {"stop": self._stop, "resume": self._resume, "export": self._export}

    def draw(self, request: Request) -> Drawn:
        runs, place = self._library.open_all(), request.place
        if not runs:
            return Drawn(render("no_runs.html", root=self._library.title))
        run = runs.get(place.get("run", "")) or next(iter(runs.values()))
        compared = [name for name in place.get("compare", "").split("\n") if name in runs and name != run.name]
        place["run"] = run.name
        html = render(
            "runs.html",
            cells={name: self._cells(one) for name, one in runs.items()},
            chosen=run.name,
            compared=compared,
            head=self._head(run, request.typed.get(f"changes:{run.name}", "")),
            remarks=_remarks(run),
            charts=charts_of([run, *(runs[name] for name in compared)]),
            export=self._export_form(run, request.typed),
            record=_record(run),
        )
        return Drawn(html)

    def _cells(self, run: SeenRun) -> Markup:
        """Renders a run's row in the list. A run that cannot be read shows an error in its own row only."""
        try:
            return render("run_cells.html", run=run, warnings=remarks.warnings_of(run), export=self._exports.of(run))
        except Exception as error:
            return Markup('<td colspan="4" class="error">{}</td>').format(explanation(error))

    @explaining
    def _head(self, run: SeenRun, changes: str) -> Markup:
        return render(
            "run_head.html",
            run=run,
            end=proposed_end(run),
            check=self._resumptions.check_of(run, changes),
            cause=for_the_page(run.cause or ""),
            warned=bool(remarks.warnings_of(run)),
            exportable=not exports.obstacle(run),
        )

    @explaining
    def _export_form(self, run: SeenRun, typed: Mapping[str, str]) -> Markup:
        return render(
            "run_export.html",
            run=run,
            obstacle=exports.obstacle(run),
            checkpoints=choices_of(run).values(),
            shapes=exports.shapes_of(run),
            chosen=exports.chosen_shape(run, typed),
            job=self._exports.of(run),
        )

    def _stop(self, request: Request) -> None:
        self._library.open(request.given["run"]).stop()

    def _resume(self, request: Request) -> None:
        given = request.given
        self._resumptions.begin(self._library.open(given["run"]), given["until"], given["changes"])

    def _export(self, request: Request) -> None:
        run = self._library.open(request.given["run"])
        self._exports.begin(run, request.given | {"shape": exports.chosen_shape(run, request.typed)})


@explaining
def _remarks(run: SeenRun) -> Markup:
    return render("run_remarks.html", run=run, warnings=remarks.warnings_of(run), summary=remarks.summary_of(run))


@explaining
def _record(run: SeenRun) -> Markup:
    return render("run_record.html", run=run, notes=remarks.notes_of(run))
