"""The Chat tab, which sends the same message to the starting model and to the trained one."""

from contextlib import suppress
from typing import Any

from etude.errors import UserError
from etude.ui.chats import Chats
from etude.ui.library import Library
from etude.ui.saved import choices_of, fingerprints, saved_steps
from etude.ui.seen_run import SeenRun
from etude.ui.talks import Attachment, Exchange, Talk
from etude.ui.turns import pieces_of
from etude.ui.views import render
from etude.ui.visits import Drawn, Request

_SECONDS_WHILE_WRITING = 0.15


class ChatTab:
    def __init__(self, library: Library, chats: Chats) -> None:
        self._library, self._chats = library, chats
        self.actions = {
            "send": self._send,
            "stop": lambda request: _talk(request).stop(),
            "edit": self._edit,
            "clear": self._clear,
            "attach": self._attach,
            "detach": lambda request: _talk(request).unsent_images.clear(),
        }

    def draw(self, request: Request) -> Drawn:
        """Draws the conversation that is under way, or else an empty one with the run that the other tabs show."""
        place, talks = request.place, request.visit.talks
        wanted = [place.get("chat", ""), place.get("run", "")]
        runs = {name: run for name, run in self._library.open_all().items() if _can_chat(run)}
        names = list(dict.fromkeys([*runs, *(name for name, talk in talks.items() if talk.exchanges)]))
        if (name := next((name for name in (*wanted, *names) if name in names), None)) is None:
            return Drawn(render("no_chat.html"))
        run, talk = runs.get(name), talks.get(name) or Talk()
        choices = choices_of(run) if run else {}
        which = request.typed.get(f"chat-checkpoint:{name}", "last")
        is_writing = talk.pending  # read first, so that a reply which ends meanwhile is drawn once more
        html = render(
            "chat.html",
            names=names,
            name=name,
            run=run,
            choices=choices.values(),
            removed=None if which in choices or not run else which,
            talk=talk,
            partners=self._chats.partners,
            pieces=lambda turns: pieces_of(turns, run.tools if run else ()),
            is_replaced=lambda exchange: run and _is_replaced(run, exchange),
        )
        return Drawn(html, _SECONDS_WHILE_WRITING if is_writing else 2)

    def _send(self, request: Request) -> dict[str, Any]:
        given = request.given
        if not given["message"].strip():
            raise UserError("Type a message first.")
        run = self._library.open(given["run"])
        if (choice := choices_of(run).get(given.get("checkpoint", ""))) is None:
            raise UserError("That checkpoint has just been removed. Choose another.")
        _talk(request).send(self._chats, run, choice.step, given["message"])
        return {"place": {"chat": run.name}, "sent": {"message": given["message"]}}

    def _edit(self, request: Request) -> dict[str, Any]:
        if not _talk(request).exchanges:
            return {}
        texts = [_talk(request).take_back(), request.typed.get("message", "")]
        return {"typed": {"message": "\n".join(filter(None, texts))}}

    def _clear(self, request: Request) -> None:
        _talk(request).stop()
        _talk(request).exchanges.clear()

    def _attach(self, request: Request) -> dict[str, Any]:
        _talk(request).unsent_images.append(Attachment.of(request.given["url"]))
        return {"place": {"chat": request.given["run"]}}


def _talk(request: Request) -> Talk:
    return request.visit.talks.setdefault(request.given["run"], Talk())


def _can_chat(run: SeenRun) -> bool:
    return bool(saved_steps(run)) and not (run.config and run.config.algorithm.kind == "reward_model")


def _is_replaced(run: SeenRun, exchange: Exchange) -> bool:
    """True if the run now has another model at the step that answered this exchange."""
    with suppress(UserError):  # the step has been pruned
        return fingerprints(run, exchange.step)[1] != exchange.replies["trained"].model.fingerprint
    return False
