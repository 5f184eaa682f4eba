"""Runs: the list, one run's charts with others laid over them, and what can be done to it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr

from etude.errors import UserError
from etude.ui import commands, form
from etude.ui.charts import HEIGHT, WIDTH, charts
from etude.ui.library import Library, SeenRun
from etude.ui.series import read_curves
from etude.ui.views import QUIET, Visit, explaining, notice, render, view

_SECONDS_BETWEEN_LOOKS = 2


def differences(runs: Sequence[SeenRun]) -> dict[str, list[str]]:
    """Each setting that is not the same in all. Those that only some kinds have are empty elsewhere."""
    texts = [form.all_texts(run.config) if run.config else {} for run in runs]
    keys = dict.fromkeys(key for own in texts for key in own if key != "run.dir")
    rows = {key: [own.get(key, "") for own in texts] for key in keys}
    changed = {key for run in runs if run.config for key in form.changed_texts(run.config)}
    return {key: row for key, row in rows.items() if len(set(row)) > 1 and (all(row) or key in changed)}


@explaining
def charts_of(runs: Sequence[SeenRun]) -> str:
    drawn = charts({run.name: read_curves(run.file("metrics.jsonl")) for run in runs})
    return render("charts.html", charts=drawn, runs=runs, differences=differences(runs), width=WIDTH, height=HEIGHT)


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
                which = gr.Dropdown(["last", "best"], value="last", label="Checkpoint")
                shape = gr.Radio(["Whole model", "Adapter"], value="Whole model", label="As", scale=2)
                export = gr.Button("Export the model", variant="primary", scale=0, min_width=170)
            exported = view("exported")
        with gr.Accordion("Config and output", open=False):
            record = view("run-record")

    def look(own: Visit) -> dict[Any, Any]:
        runs = {}
        for name in library.names():
            with suppress(UserError):  # it has just been removed
                runs[name] = library.open(name)
        own.run = own.run if own.run in runs else next(iter(runs), None)
        drawn = [runs[name] for name in dict.fromkeys([own.run, *own.overlaid]) if name in runs]
        listed = render("run_list.html", runs=runs.values(), drawn=[run.name for run in drawn], root=library.root)
        parts: dict[Any, Any] = {table: listed, detail: gr.update(visible=bool(drawn))}
        if drawn:
            run = drawn[0]
            parts |= {
                summary: render("run_summary.html", run=run),
                notes: render("run_notes.html", run=run),
                curves: charts_of(drawn),
                record: explaining(lambda: render("run_record.html", config=run.config_text, console=run.console))(),
                stop: gr.update(visible=run.live, interactive=run.state == "running"),
                resume: gr.update(visible=not run.live, value="Train further" if run.state == "finished" else "Resume"),
                steps: gr.update(visible=not run.live, value=run.steps * (2 if run.step >= run.steps else 1)),
                which: gr.update(choices=["last", "best", *map(str, run.checkpoints)]),
            }
        return {part: own.if_changed(f"runs/{outputs.index(part)}", value) for part, value in parts.items()}

    def choose(own: Visit, event: gr.EventData) -> tuple[str, str]:
        if event.action == "open":
            own.run = event.run
        elif event.run in own.overlaid:
            own.overlaid.remove(event.run)
        else:
            own.overlaid.append(event.run)
        return "", ""

    @explaining
    def stop_run(own: Visit) -> str:
        library.open(own.run).stop()
        return ""

    @explaining
    def resume_run(own: Visit, until: int | None) -> str:
        library.open(own.run).resume(until)
        return ""

    @explaining
    def export_run(own: Visit, folder: str, checkpoint: str, kind: str) -> str:
        if not folder.strip():
            raise UserError("Name a folder to export to.")
        place, flags = Path(folder.strip()).expanduser().absolute(), ["--adapter"] * (kind == "Adapter")
        said = commands.run_to_end("export", library.open(own.run).path, place, f"--checkpoint={checkpoint}", *flags)
        return notice(said, "log", "Exported")

    outputs = [table, detail, summary, notes, curves, record, stop, resume, steps, which]
    after = [
        table.select(choose, visit, [outcome, exported], trigger_mode="multiple", **QUIET),
        stop.click(stop_run, visit, outcome, **QUIET),
        resume.click(resume_run, [visit, steps], outcome, **QUIET),
    ]
    occasions: list[Any] = [tab.select, gr.Timer(_SECONDS_BETWEEN_LOOKS).tick, *also_on]
    for when in (*occasions, *(event.then for event in after)):
        when(look, visit, outputs, **QUIET)
    export.click(lambda: notice("Exporting…"), None, exported, **QUIET).then(
        export_run, [visit, out, which, shape], exported, show_progress="hidden"
    )
