"""What the tabs share. All HTML comes from templates that escape, so users' and models' text stays text."""

import json
import logging
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, ParamSpec

import gradio as gr
import jinja2
from markupsafe import Markup, escape

from etude.errors import UserError
from etude.system.secrets import scrubbed
from etude.types import Message

P = ParamSpec("P")

STATIC = Path(__file__).parent / "static"
QUIET: dict[str, Any] = {"show_progress": "hidden", "concurrency_id": "page", "concurrency_limit": 1}
"""Gradio options for quick handlers. They run one at a time, so that a slow redraw cannot overwrite a later one."""


@dataclass
class Talk:
    """One conversation in the Chat tab. Its images are data URLs."""

    run: str | None = None
    step: int | None = None
    said: dict[str, list[Message]] = field(default_factory=dict)
    """Maps each side, `start` and `trained`, to its messages. While a reply is awaited, both end with the question."""
    images: list[str] = field(default_factory=list)
    unsent_images: list[str] = field(default_factory=list)


@dataclass
class Visit:
    """The state of one browser tab."""

    run: str | None = None
    just_started: bool = False
    overlaid: list[str] = field(default_factory=list)
    followed: str | None = None
    """The id of the validation task that is being followed through the run."""
    page: int = 0
    sampled: tuple[str | None, str, int] | None = None
    """The run and the log that the Samples controls were last set for, and that log's last step at the time."""
    talk: Talk = field(default_factory=Talk)
    shown: dict[str, Any] = field(default_factory=dict)

    def if_changed(self, place: str, value: Any) -> Any:
        """Returns `value`, or a skip if `place` already shows it, since a redraw would lose the user's selection."""
        if self.shown.get(place) == value:
            return gr.skip()
        self.shown[place] = dict(value) if isinstance(value, dict) else value  # Gradio mutates an update
        return value


def number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"


def _with_code(text: str) -> Markup:
    """Renders the Markdown of a setting's help as HTML, keeping code spans and dropping links."""
    unlinked = re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", text)
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(unlinked))))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("etude.ui"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_templates.filters |= {"number": number, "with_code": _with_code, "as_text": _as_text}


def render(template: str, **values: Any) -> str:
    # A log may hold a lone surrogate, which cannot be sent to the browser.
    return _templates.get_template(template).render(values).encode(errors="replace").decode()


def notice(text: str, tone: str = "plain", title: str = "") -> str:
    return render("notice.html", text=text, tone=tone, title=title)


def explanation(error: Exception) -> str:
    if isinstance(error, UserError | OSError):
        return scrubbed(str(error))
    _log_once(scrubbed(traceback.format_exc()))
    return scrubbed(f"This cannot be shown. A file of the run may be damaged. ({type(error).__name__}: {error})")


@lru_cache(maxsize=64)
def _log_once(text: str) -> None:
    """Logs a warning once, although the page meets the same error at every refresh."""
    logging.getLogger("etude").warning(text)


def explaining(handler: Callable[P, str]) -> Callable[P, str]:
    """Wraps a handler so that an error is shown in place of its HTML. Gradio's pop-ups would not escape the text."""

    @wraps(handler)
    def explained(*args: P.args, **kwargs: P.kwargs) -> str:
        try:
            return handler(*args, **kwargs)
        except Exception as error:  # otherwise the page would keep its old content, and say nothing
            return notice(explanation(error), "bad")

    return explained


def view(name: str, html: str = "") -> gr.HTML:
    """Creates an HTML region of the page. Its `select` event carries the `data-` attributes of what was clicked."""
    script = (STATIC / "view.js").read_text(encoding="utf-8")
    return gr.HTML(html, elem_id=name, elem_classes="etude", js_on_load=script, apply_default_css=False)
