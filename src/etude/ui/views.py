"""Renders the page's HTML. All of it comes from templates that escape, so users' and models' text stays text."""

import logging
import re
import traceback
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, ParamSpec

import jinja2
from markupsafe import Markup, escape

from etude.errors import UserError
from etude.system.secrets import scrubbed
from etude.ui.numbers import digits_to_tell_apart, number
from etude.ui.wording import for_the_page

P = ParamSpec("P")


def matcher(search: str) -> re.Pattern[str]:
    """Returns the pattern that both finds a search's matches and highlights them."""
    return re.compile(f"({re.escape(search)})", re.IGNORECASE)


def _marked(text: Any, search: str | None) -> Markup:
    parts = matcher(search).split(str(text)) if search else [str(text)]
    return Markup().join(Markup("<mark>{}</mark>").format(part) if at % 2 else part for at, part in enumerate(parts))


def _with_code(text: str) -> Markup:
    """Renders the Markdown of a setting's help as HTML, keeping code spans and dropping links."""
    unlinked = re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", text)
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(unlinked))))


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("etude.ui"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_templates.filters |= {"number": number, "digits": digits_to_tell_apart, "with_code": _with_code, "marked": _marked}


def render(template: str, **values: Any) -> Markup:
    # A log may hold a lone surrogate, which cannot be sent to the browser.
    return Markup(_templates.get_template(template).render(values).encode(errors="replace").decode())


def explanation(error: Exception) -> str:
    if isinstance(error, UserError | OSError):
        return for_the_page(scrubbed(str(error)))
    _log_once(scrubbed(traceback.format_exc()))
    return scrubbed(f"This cannot be shown. A file of the run may be damaged. ({type(error).__name__}: {error})")


@lru_cache(maxsize=64)
def _log_once(text: str) -> None:
    """Logs a warning once, although the page meets the same error at every refresh."""
    logging.getLogger("etude").warning(text)


def apology(error: Exception) -> Markup:
    return render("notice.html", text=explanation(error))


def explaining(draw: Callable[P, Markup]) -> Callable[P, Markup]:
    """Wraps a function that draws a part of a tab, so that an error takes that part's place and spoils no other."""

    @wraps(draw)
    def explained(*args: P.args, **kwargs: P.kwargs) -> Markup:
        try:
            return draw(*args, **kwargs)
        except Exception as error:
            return apology(error)

    return explained
