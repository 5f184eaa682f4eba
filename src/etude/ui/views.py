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
from etude.types import Message

P = ParamSpec("P")

STATIC = Path(__file__).parent / "static"
QUIET: dict[str, Any] = {"show_progress": "hidden", "concurrency_id": "page", "concurrency_limit": 1}
"""For a quick handler. They take turns, so that a slow redraw cannot land on top of a later click's."""


@dataclass
class Talk:
    """One conversation. Pictures are data URLs."""

    run: str | None = None
    step: int | None = None
    said: dict[str, list[Message]] = field(default_factory=dict)
    """By side. While a reply is awaited, each ends with the question."""
    pictures: list[str] = field(default_factory=list)
    unsent_pictures: list[str] = field(default_factory=list)


@dataclass
class Visit:
    """What one browser tab is looking at."""

    run: str | None = None
    just_started: bool = False
    overlaid: list[str] = field(default_factory=list)
    followed: str | None = None
    """The id of a validation task."""
    page: int = 0
    sampled: tuple[str | None, str, int] | None = None
    """The run and the log that the controls of Samples were set for, and the last step then."""
    talk: Talk = field(default_factory=Talk)
    shown: dict[str, Any] = field(default_factory=dict)

    def if_changed(self, place: str, value: Any) -> Any:
        """Redrawing what is already there would lose the reader's selection."""
        if self.shown.get(place) == value:
            return gr.skip()
        self.shown[place] = dict(value) if isinstance(value, dict) else value  # Gradio takes an update apart
        return value


def number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"


def _with_code(text: str) -> Markup:
    """Of the config's own help, which is Markdown."""
    unlinked = re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", text)
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(unlinked))))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("etude.ui"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_templates.filters |= {"number": number, "with_code": _with_code, "as_text": _as_text}


def render(template: str, **values: Any) -> str:
    # Half a surrogate pair, which a log may hold, cannot be sent.
    return _templates.get_template(template).render(values).encode(errors="replace").decode()


def notice(text: str, tone: str = "plain", title: str = "") -> str:
    return render("notice.html", text=text, tone=tone, title=title)


def explanation(error: Exception) -> str:
    if isinstance(error, UserError | OSError):
        return str(error)
    _log_once(traceback.format_exc())
    return f"This cannot be shown. A file of the run may be damaged. ({type(error).__name__}: {error})"


@lru_cache(maxsize=64)
def _log_once(text: str) -> None:
    """The page looks again every few seconds."""
    logging.getLogger("etude").warning(text)


def explaining(handler: Callable[P, str]) -> Callable[P, str]:
    """Shows a mistake in place of the handler's HTML. Gradio's own pop-ups would read it as HTML."""

    @wraps(handler)
    def explained(*args: P.args, **kwargs: P.kwargs) -> str:
        try:
            return handler(*args, **kwargs)
        except Exception as error:  # or the page would keep what it showed, and say nothing
            return notice(explanation(error), "bad")

    return explained


def view(name: str, html: str = "") -> gr.HTML:
    """A part of the page. Its `select` event has the `data-` attributes of what was clicked."""
    script = (STATIC / "view.js").read_text(encoding="utf-8")
    return gr.HTML(html, elem_id=name, elem_classes="etude", js_on_load=script, apply_default_css=False)
