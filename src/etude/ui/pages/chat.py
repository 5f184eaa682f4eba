"""The Chat tab, which sends the same message to the starting model and to the trained one."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import gradio as gr

from etude.chat.image_marks import MARK
from etude.errors import UserError
from etude.types import CUT_OFF
from etude.ui.chats import Chats
from etude.ui.library import Library
from etude.ui.views import QUIET, Talk, Visit, explanation, render, view

_SIDES = ("start", "trained")


def draw(visit: Visit, **more: Any) -> str:
    return render("talk.html", talk=visit.talk, mark=MARK, **more)


def controls_for(library: Library, visit: Visit) -> list[Any]:
    """Returns updates for the run and checkpoint dropdowns, and the conversation's HTML.

    The conversation is kept as long as the run and the checkpoint stay the same.
    """
    steps = {}
    for name in library.names():
        with suppress(UserError):  # it has just been removed
            steps[name] = library.open(name).checkpoints[::-1]
    names = [name for name in steps if steps[name]]
    chosen = next((name for name in (visit.run, visit.talk.run, *names) if name in names), None)
    saved = steps[chosen] if chosen else []
    if chosen != visit.talk.run or visit.talk.step not in saved or not (visit.talk.said or visit.talk.unsent_images):
        visit.talk = Talk(chosen, next(iter(saved), None))
    return [
        gr.update(choices=names, value=chosen),
        gr.update(choices=[(f"step {step}", step) for step in saved], value=visit.talk.step),
        draw(visit),
    ]


def exchange(library: Library, chats: Chats, visit: Visit, text: str) -> Iterator[tuple[str, Any]]:
    """Sends a message. Yields the conversation's HTML and the message box's text, before and after the replies."""
    talk = visit.talk  # a new conversation may begin while the models write, and must not get their replies
    if not text.strip() or talk.step is None:
        yield draw(visit), text
        return
    said, images, added = talk.said, talk.images, talk.unsent_images
    turn = {"role": "user", "content": MARK * len(added) + text}
    talk.said = {side: [*said.get(side, []), turn] for side in _SIDES}
    talk.images, talk.unsent_images = images + added, []
    yield draw(visit), ""
    try:
        answers = chats.ask(library.open(talk.run).path, talk.step, talk.said, talk.images)
    except Exception as error:
        talk.said, talk.images, talk.unsent_images = said, images, added + talk.unsent_images
        yield (draw(visit, error=explanation(error)), text) if talk is visit.talk else (draw(visit), gr.skip())
        return
    for side in _SIDES:
        talk.said[side].append({"role": "assistant", "content": answers[side]["reply"]})
    cut_off = [side for side in _SIDES if answers[side]["stop"] in CUT_OFF and talk is visit.talk]
    yield draw(visit, cut_off=cut_off), gr.skip()


def chat_page(library: Library, chats: Chats, visit: gr.State, tab: gr.Tab) -> None:
    with gr.Row(elem_id="chat-controls"):
        run = gr.Dropdown([], label="Run", scale=3)
        checkpoint = gr.Dropdown([], label="Checkpoint", scale=1)
        clear = gr.Button("New conversation", scale=0, min_width=210)
    shown = view("talk")
    with gr.Row(elem_id="composer"):
        message = gr.Textbox(label="Message", placeholder="Ask both models something", scale=5)
        send = gr.Button("Send", variant="primary", scale=0, min_width=120)

    def choose_run(visit: Visit, name: str) -> list[Any]:
        if name == visit.talk.run:  # the dropdown only lost focus
            return [gr.skip()] * 3
        visit.run = name
        return controls_for(library, visit)

    def begin(visit: Visit, step: int | None) -> str:
        visit.talk = Talk(visit.talk.run, step)
        return draw(visit)

    def choose_step(visit: Visit, step: int | None) -> str:
        return draw(visit) if step == visit.talk.step else begin(visit, step)

    def attach(visit: Visit, event: gr.EventData) -> str:
        if not str(event.url).startswith("data:image/"):  # anything else might be a path, or another host's address
            return draw(visit, error="That file is not an image.")
        visit.talk.unsent_images.append(event.url)
        return draw(visit)

    def detach(visit: Visit) -> str:
        visit.talk.unsent_images = []
        return draw(visit)

    def ask(visit: Visit, text: str) -> Iterator[tuple[str, Any]]:
        yield from exchange(library, chats, visit, text)

    tab.select(lambda visit: controls_for(library, visit), visit, [run, checkpoint, shown], **QUIET)
    run.input(choose_run, [visit, run], [run, checkpoint, shown], trigger_mode="always_last", **QUIET)
    checkpoint.input(choose_step, [visit, checkpoint], shown, trigger_mode="always_last", **QUIET)
    clear.click(begin, [visit, checkpoint], shown, **QUIET)
    shown.upload(attach, visit, shown, **QUIET)
    shown.select(detach, visit, shown, **QUIET)
    gr.on([send.click, message.submit], ask, [visit, message], [shown, message], show_progress="hidden")
