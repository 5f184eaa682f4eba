"""The New run tab, which fills in a config, checks it and starts it."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from etude.config.loading import as_tree, forget_tuners_defaults, parse_tree, recipes, validate
from etude.config.tree import Config
from etude.config.yaml_text import value_as_text
from etude.errors import UserError
from etude.system.secrets import scrubbed
from etude.ui import form, slots
from etude.ui.checking import NAME, Check
from etude.ui.faults import field_at_fault, missing_files
from etude.ui.library import Library
from etude.ui.views import render
from etude.ui.visits import Drawn, Request
from etude.ui.wording import for_the_page

_NAME_FIELD = form.Field(NAME, "The name of the run's folder, within the runs folder.", "required")
_ESSENTIAL = (
    *(NAME, "model.path", "data.train_files", "data.val_files", "data.val_fraction", slots.GENERATOR),
    *("algorithm.kind", "algorithm.teacher.path", "algorithm.reward_coef"),
    *("reward", "rollout.max_new_tokens", "tuner.kind", "model.quantize", "run.steps"),
)
_OF_AGENTS = (
    "tools",
    "env.",
    "agent",
    "max_turns",
    "max_episode_tokens",
    "turn_timeout",
    "max_result_chars",
    "advance",
)


def draft_of(library: Library, texts: form.Texts) -> form.FormResult:
    """Reads the form. Its `run.dir` is only a name within the runs folder, so that the page can find the run."""
    place, errors = "", {}
    try:
        place = value_as_text(str(library.place_for(texts.get(NAME, "").strip())))
    except UserError as error:
        errors[NAME] = str(error)
    draft = form.read({**texts, NAME: place})
    for message in missing_files(draft.config) if draft.config else ():
        errors.setdefault(field_at_fault(message, texts), message)
    return form.FormResult(draft.overrides, None, draft.errors | errors) if errors else draft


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
    return texts | {NAME: f"{name if kind == 'recipe' else 'run'}-{datetime.now():%m%d-%H%M%S}"}


class NewRunTab:
    def __init__(self, library: Library) -> None:
        self._library = library
        self.actions = {"load": self._load, "restore": self._restore, "check": self._check, "cancel": self._cancel}

    def draw(self, request: Request) -> Drawn:
        visit, shown, texts = request.visit, slots.shown_fields(request.slots), slots.texts_in(request.slots)
        visit.guarded = {slot: text for slot, text in request.slots.items() if slots.may_hold_a_secret(slot)}
        draft = draft_of(self._library, texts)
        if (check := visit.check) and not check.outlasts(texts, bool(draft.errors), request.typed.get("card", "")):
            self._cancel(request)
            check = None
        errors = dict(draft.errors)
        if check and check.job and check.job.error and check.is_of(texts):
            every_field = {one.key: texts.get(one.key, "") for one in shown.values()}
            errors.setdefault(field_at_fault(check.job.error, every_field), check.job.error)
        html = render(
            "new_run.html",
            sections=_sections((shown | {NAME: _NAME_FIELD}).items()),
            slots=request.slots,
            guarded=slots.may_hold_a_secret,
            many_lines=form.MANY_LINES,
            errors={key: for_the_page(scrubbed(message)) for key, message in errors.items()},
            hints=_hints(request.slots, draft.config),
            draft=draft,
            check=check,
            source=request.typed.get("source", "nothing:"),
            can_undo=bool(request.typed.get("undo")),
            recipes=recipes(),
            runs=self._library.names(),
        )
        more: dict[str, Any] = {"storable": slots.storable(request.slots)}
        if check and check.starts and check.passed:
            more |= {"started": check.name, "next_name": self._library.name_after(check.name)}
        return Drawn(html, 0.5 if check and check.running else 2, more)

    def _load(self, request: Request) -> dict[str, Any]:
        kind, _, name = request.given["source"].partition(":")
        return {"slots": slots.slots_for(starting_texts(self._library, kind, name, request.given.get("text", "")))}

    def _restore(self, request: Request) -> dict[str, Any]:
        """Gives a reloaded page back the texts that it could not store, since they may hold secrets."""
        return {"slots": request.slots | request.visit.guarded, "typed": request.visit.typed | request.typed}

    def _check(self, request: Request) -> None:
        if (earlier := request.visit.check) and earlier.starts and earlier.running:
            return
        self._cancel(request)
        texts, starts = slots.texts_in(request.slots), "starts" in request.given
        draft, card = draft_of(self._library, texts), request.typed.get("card", "")
        request.visit.check = Check(self._library, texts, draft, starts=starts, card=card)

    def _cancel(self, request: Request) -> None:
        if request.visit.check:
            request.visit.check.cancel()
        request.visit.check = None


def _sections(shown: Iterable[tuple[str, form.Field]]) -> dict[str, list[tuple[str, form.Field]]]:
    """Sorts the slots and their fields under titles. The essential ones come first, under none."""
    sections: dict[str, list[tuple[str, form.Field]]] = {"": [], "Tuner": []}
    for slot, one in shown:
        section, _, name = one.key.partition(".")
        is_of_agents = section == "rollout" and name.startswith(_OF_AGENTS)
        title = "" if one.key in _ESSENTIAL else "Agents and tools" if is_of_agents else section.capitalize()
        sections.setdefault(title, []).append((slot, one))
    sections[""].sort(key=lambda pair: _ESSENTIAL.index(pair[1].key))
    return sections


def _hints(typed: slots.Slots, config: Config | None) -> dict[str, str]:
    """Maps a field's key to a remark on where the run's tasks come from."""
    hints, data = {}, config.data if config else None
    if kind := slots.generator_set_aside(typed):
        hints[slots.GENERATOR] = f"Your data alone is used, and {kind} is off. To mix them, choose it again."
    if data and data.train_files and data.generator:
        hints[slots.GENERATOR] = f"{data.generator.share:.0%} of the tasks are generated, and not from your data."
    elif data and data.train_files and not (data.val_files or data.val_fraction):
        hints["data.val_fraction"] = "For held-out scores before and after training, set this or data.val_files."
    return hints
