"""Passes the browser's requests to the tabs, each of which has a module here."""

import zlib
from functools import lru_cache
from typing import Any

from etude.ui.chats import Chats
from etude.ui.library import Library
from etude.ui.pages.chat import ChatTab
from etude.ui.pages.new_run import NewRunTab
from etude.ui.pages.runs import RunsTab
from etude.ui.pages.samples import SamplesTab
from etude.ui.views import apology, explanation
from etude.ui.visits import Drawn, Request, Tab, Visit

_MOST_VISITS = 256


class Pages:
    def __init__(self, library: Library, chats: Chats) -> None:
        self._library = library
        self._tabs: dict[str, Tab] = {
            "new": NewRunTab(library),
            "runs": RunsTab(library),
            "samples": SamplesTab(library),
            "chat": ChatTab(library, chats),
        }
        self._visit = lru_cache(_MOST_VISITS)(lambda name: Visit())

    def draw(self, sent: dict[str, Any]) -> dict[str, Any]:
        """Returns the open tab's HTML, unless the browser already has it, and the place that it shows."""
        with self._library.lock:
            request = self._request(sent)
            request.visit.typed = request.typed
            try:
                drawn = self._tabs[request.place["tab"]].draw(request)
            except Exception as error:
                drawn = Drawn(apology(error))
        mark = zlib.crc32(drawn.html.encode())
        html = None if mark == sent.get("mark") else str(drawn.html)
        return {"html": html, "mark": mark, "place": request.place, "seconds": drawn.seconds, **drawn.more}

    def act(self, sent: dict[str, Any]) -> dict[str, Any]:
        """Does what a button asks for, and returns its error, or else its changes to what the browser holds."""
        with self._library.lock:
            request = self._request(sent)
            try:
                tab, _, action = request.given["action"].partition(".")
                return self._tabs[tab].actions[action](request) or {}
            except Exception as error:
                return {"error": explanation(error)}

    def _request(self, sent: dict[str, Any]) -> Request:
        place, slots, typed, given = (_texts(sent.get(name)) for name in ("place", "slots", "typed", "given"))
        if place.get("tab") not in self._tabs:
            place["tab"] = "runs" if self._library.names() else "new"
        return Request(self._visit(str(sent.get("visit"))), place, slots, typed, given)


def _texts(sent: Any) -> dict[str, str]:
    """Returns the browser's texts without lone surrogates, which could not be sent back."""
    return {key: str(text).encode(errors="replace").decode() for key, text in (sent or {}).items()}
