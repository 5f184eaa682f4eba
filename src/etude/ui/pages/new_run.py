"""The New run tab, which fills in a config, checks it and starts it."""

import json
from datetime import datetime
from itertools import groupby
from typing import Any

import gradio as gr

from etude.config.loading import as_tree, forget_tuners_defaults, parse_tree, recipes, validate
from etude.config.yaml_text import value_as_text
from etude.errors import UserError
from etude.system.secrets import scrubbed
from etude.ui import commands, form
from etude.ui.library import Library
from etude.ui.views import QUIET, STATIC, Visit, explaining, explanation, notice, render, view

NAME = form.Field("run.dir", "The name of the run's folder, within the runs folder.", "required")
_COLLECT = "(texts, ...rest) => [JSON.stringify(window.etudeTexts()), ...rest]"


def draft_of(library: Library, texts: form.Texts) -> form.FormResult:
    """Reads the form. Its `run.dir` is only a name within the runs folder, so that the page can find the run."""
    try:
        place = library.place_for(texts.get(NAME.key, "").strip())
    except UserError as error:
        draft = form.read({**texts, NAME.key: ""})
        return form.FormResult(draft.overrides, None, draft.errors | {NAME.key: str(error)})
    return form.read({**texts, NAME.key: value_as_text(str(place))})


def starting_texts(library: Library, kind: str, name: str, text: str = "") -> dict[str, str]:
    """Returns the form's first texts. `kind` says where they come from: a `recipe`, a `run`, a `file` or nothing."""
    if kind == "run":
        tree = as_tree(validate(parse_tree(library.open(name).config_text, name)))
        forget_tuners_defaults(tree)
        texts = form.changed_texts(validate(tree))
    else:
        if kind == "recipe":
            text = recipes()[name].read_text(encoding="utf-8")
        texts = form.texts_of(parse_tree(text, name))
    return texts | {NAME.key: f"{name if kind == 'recipe' else 'run'}-{datetime.now():%m%d-%H%M%S}"}


def new_run_page(library: Library, visit: gr.State) -> Any:
    """Builds the tab, and returns the Start button's click event."""

    def begin(choice: dict[str, str]) -> dict[str, Any]:
        try:
            return {"texts": starting_texts(library, **choice)}
        except Exception as error:
            return {"error": explanation(error)}

    def review(texts: dict[str, str]) -> dict[str, Any]:
        draft = draft_of(library, texts)
        shown = {one.key: one for one in form.fields(texts)} | {NAME.key: NAME}
        essential = [shown.pop(key) for key in (NAME.key, *form.ESSENTIAL)]
        sections = {
            name: list(members) for name, members in groupby(shown.values(), lambda one: one.key.partition(".")[0])
        }
        sections = {"tuner": sections.pop("tuner", [])} | sections
        return {
            "fields": render("fields.html", essential=essential, sections=sections),
            "starts": render("starts.html", recipes=recipes(), runs=library.names()),
            "errors": {key: scrubbed(message) for key, message in draft.errors.items()},
            "yaml": draft.yaml,
            "command": draft.command,
        }

    def sound(texts: str) -> form.FormResult:
        draft = draft_of(library, json.loads(texts))
        if draft.errors:
            raise UserError("\n".join(draft.errors.values()))
        return draft

    @explaining
    def check(texts: str) -> str:
        draft = sound(texts)
        return notice(commands.check(draft.yaml, draft.secrets), "log", "The check passed")

    @explaining
    def start(texts: str, visit: Visit) -> str:
        visit.just_started, name = False, json.loads(texts).get(NAME.key, "").strip()
        draft = sound(texts)
        library.start(name, draft.yaml, draft.secrets)
        visit.run, visit.just_started = name, True
        return notice(f"{name} has been started. It is under Runs.", "good")

    with gr.Row(equal_height=False):
        with gr.Column(scale=3):
            gr.HTML(
                render("form.html"),
                js_on_load=(STATIC / "form.js").read_text(encoding="utf-8"),
                server_functions=[begin, review],
                elem_classes="etude",
                apply_default_css=False,
            )
        with gr.Column(scale=2, elem_id="beside-form"):
            with gr.Row():
                check_button, start_button = gr.Button("Check"), gr.Button("Start", variant="primary")
            outcome = view("outcome")
            view("preview", render("preview.html"))
    texts = gr.Textbox(visible=False)
    check_button.click(lambda: notice("Checking the data, the reward and the memory…"), None, outcome).then(
        check, texts, outcome, js=_COLLECT, show_progress="hidden"
    )
    # This shares a queue with the list of runs, which would show a new folder without a process as a failed run.
    return start_button.click(start, [texts, visit], outcome, js=_COLLECT, **QUIET)
