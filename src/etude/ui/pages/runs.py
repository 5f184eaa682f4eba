"""The Runs tab: the list of runs, their charts, and the buttons that stop, resume and export one."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from etude.errors import UserError
from etude.ui import commands, form
from etude.ui.charts import HEIGHT, WIDTH, charts
from etude.ui.library import Library, SeenRun
from etude.ui.series import read_curves
from etude.ui.views import QUIET, Visit, explaining, explanation, notice, render, view

_SECONDS_BETWEEN_LOOKS = 2


def differences(runs: Sequence[SeenRun]) -> dict[str, list[str]]:
    """Maps each setting that differs between the runs to its text in each. A run that lacks it gets ''."""
    texts = [form.all_texts(run.config) if run.config else {} for run in runs]
    keys = dict.fromkeys(key for run_texts in texts for key in run_texts if key != "run.dir")
    rows = {key: [run_texts.get(key, "") for run_texts in texts] for key in keys}
    changed = {key for run in runs if run.config for key in form.changed_texts(run.config)}
    return {key: row for key, row in rows.items() if len(set(row)) > 1 and (all(row) or key in changed)}


@explaining
def charts_of(runs: Sequence[SeenRun]) -> str:
    drawn = charts({run.name: read_curves(run.file("metrics.jsonl")) for run in runs})
    return render("charts.html", charts=drawn, runs=runs, differences=differences(runs), width=WIDTH, height=HEIGHT)


def list_of(runs: Sequence[SeenRun], drawn: Sequence[SeenRun], folder: str) -> str:
    """Renders the list of runs. A run that cannot be read shows an error in its own row only."""
    cells = {}
    for run in runs:
        try:
            cells[run.name] = Markup(render("run_cells.html", run=run))
        except Exception as error:
            cells[run.name] = Markup('<td colspan="5" class="error">{}</td>').format(explanation(error))
    return render("run_list.html", runs=runs, cells=cells, drawn=[run.name for run in drawn], root=folder)


@explaining
def part_of(run: SeenRun, template: str) -> str:
    return render(template, run=run)


def proposed_end(run: SeenRun) -> int:
    return run.steps * (2 if run.state == "finished" and run.step >= run.steps else 1)


def runs_page(library: Library, visit: gr.State, tab: gr.Tab, also_on: Sequence[Callable[..., Any]]) -> None:
    table = view("run-list")
    with gr.Column(visible=False) as detail:
        with gr.Row(equal_height=False, elem_id="run-head"):
            with gr.Column(scale=5):
                summary = view("run-summary")
            steps = gr.Number(label="Until step", precision=0, scale=0, min_width=110)
            stop = gr.Button("Stop and save", scale=0, min_width=150)
            resume = gr.Button("Resume", variant="primary", scale=0, min_width=150)
        outcome, notes = view("run-outcome"), view("run-notes")
        curves = view("run-charts")
        with gr.Accordion("Export", open=False):
            with gr.Row(elem_id="export"):
                out = gr.Textbox(label="To folder", placeholder="my-model", scale=3)
                which = gr.Dropdown(["last", "best"], value="last", label="Checkpoint", allow_custom_value=True)
                shape = gr.Radio(["Whole model", "Adapter"], value="Whole model", label="As", scale=2)
                export = gr.Button("Export the model", variant="primary", scale=0, min_width=170)
            exported = view("exported")
        with gr.Accordion("Config and output", open=False):
            record = view("run-record")

    def look(visit: Visit) -> dict[Any, Any]:
        runs = {}
        for name in library.names():
            with suppress(UserError):  # it has just been removed
                runs[name] = library.open(name)
        visit.run = visit.run if visit.run in runs else next(iter(runs), None)
        drawn = [runs[name] for name in dict.fromkeys([visit.run, *visit.overlaid]) if name in runs]
        listed = list_of(list(runs.values()), drawn, library.title)
        parts: dict[Any, Any] = {table: listed, detail: gr.update(visible=bool(drawn))}
        if drawn:
            run = drawn[0]
            parts |= {
                summary: part_of(run, "run_summary.html"),
                notes: part_of(run, "run_notes.html"),
                curves: charts_of(drawn),
                record: part_of(run, "run_record.html"),
                stop: gr.update(visible=run.live, interactive=run.state == "running"),
                resume: gr.update(visible=not run.live, value="Train further" if run.state == "finished" else "Resume"),
                steps: gr.update(visible=not run.live, value=proposed_end(run)),
                which: gr.update(choices=["last", "best", *map(str, run.checkpoints)]),
            }
        # another run was chosen, so clear the old one's inputs and messages
        if visit.shown.get("runs/chosen") != visit.run:
            visit.shown = {"runs/chosen": visit.run}
            parts |= {outcome: "", exported: "", which: parts.get(which, gr.update()) | {"value": "last"}}
        return {part: visit.if_changed(f"runs/{outputs.index(part)}", value) for part, value in parts.items()}

    def choose(visit: Visit, event: gr.EventData) -> None:
        if event.action == "open":
            visit.run = event.run
        elif event.run in visit.overlaid:
            visit.overlaid.remove(event.run)
        elif event.run != visit.run:  # the chosen run is always drawn
            visit.overlaid.append(event.run)

    @explaining
    def stop_run(visit: Visit) -> str:
        library.open(visit.run).stop()
        return ""

    @explaining
    def resume_run(visit: Visit, until: int | None) -> str:
        library.open(visit.run).resume(until)
        return ""

    @explaining
    def export_run(visit: Visit, folder: str, checkpoint: str, kind: str) -> str:
        if not folder.strip():
            raise UserError("Name a folder to export to.")
        place, flags = Path(folder.strip()).expanduser().absolute(), ["--adapter"] * (kind == "Adapter")
        said = commands.run_to_end("export", library.open(visit.run).path, place, f"--checkpoint={checkpoint}", *flags)
        return notice(said, "log", "Exported")

    outputs = [table, detail, summary, notes, curves, record, stop, resume, steps, which, outcome, exported]
    after = [
        table.select(choose, visit, None, trigger_mode="multiple", **QUIET),
        stop.click(stop_run, visit, outcome, **QUIET),
        resume.click(resume_run, [visit, steps], outcome, **QUIET),
    ]
    occasions: list[Any] = [tab.select, gr.Timer(_SECONDS_BETWEEN_LOOKS).tick, *also_on]
    for when in (*occasions, *(event.then for event in after)):
        when(look, visit, outputs, **QUIET)
    export.click(lambda: notice("Exporting…"), None, exported, **QUIET).then(
        export_run, [visit, out, which, shape], exported, show_progress="hidden"
    )
