"""Chat: the same message to the starting model and to the trained one."""

from collections.abc import Iterator
from typing import Any

import gradio as gr

from etude.errors import UserError
from etude.tasks.image_marks import MARK
from etude.types import Message
from etude.ui.chats import Chats
from etude.ui.library import Library
from etude.ui.views import QUIET, Visit, render, view

_SIDES = ("start", "trained")


def chat_page(library: Library, chats: Chats, visit: gr.State, tab: gr.Tab) -> None:
    with gr.Row(elem_id="chat-controls"):
        run = gr.Dropdown([], label="Run", scale=3)
        checkpoint = gr.Dropdown([], label="Checkpoint", scale=1)
        clear = gr.Button("New conversation", scale=0, min_width=180)
    talk = view("talk")
    with gr.Row(elem_id="composer"):
        message = gr.Textbox(label="Message", placeholder="Ask both models something", scale=5)
        send = gr.Button("Send", variant="primary", scale=0, min_width=120)

    def draw(own: Visit, conversations: dict[str, list[Message]] | None = None, **more: Any) -> str:
        said = conversations or own.conversations
        return render("talk.html", visit=own, said=said, mark=MARK, **more)

    def forget(own: Visit) -> str:
        own.conversations, own.pictures, own.unsent_pictures = {}, [], 0
        return draw(own)

    def set_controls(own: Visit) -> list[Any]:
        steps = {name: library.open(name).checkpoints for name in library.names()}
        names = [name for name in steps if steps[name]]
        name = own.run if own.run in names else next(iter(names), None)
        html = draw(own) if name == own.chatting_with else None
        own.chatting_with, choices = name, [(f"step {step}", step) for step in reversed(steps.get(name or "", []))]
        return [
            gr.update(choices=names, value=name),
            gr.update(choices=choices, value=choices[0][1] if choices else None),
            html or forget(own),
        ]

    def choose_run(own: Visit, name: str) -> list[Any]:
        own.run = name
        return set_controls(own)

    def attach(own: Visit, event: gr.EventData) -> str:
        if str(event.url).startswith("data:image/"):  # anything else might be a path, or another host's address
            own.pictures.append(event.url)
            own.unsent_pictures += 1
        return draw(own)

    def ask(own: Visit, step: int | None, text: str) -> Iterator[tuple[str, Any]]:
        if not text.strip() or step is None:
            yield draw(own), text
            return
        turn = {"role": "user", "content": MARK * own.unsent_pictures + text}
        asked = {side: [*own.conversations.get(side, []), turn] for side in _SIDES}
        yield draw(own, asked, waiting=True), ""
        try:
            answers = chats.ask(library.open(own.chatting_with).path, step, asked, own.pictures)
        except UserError as error:
            yield draw(own, error=str(error)), text
            return
        own.conversations = {
            side: [*asked[side], {"role": "assistant", "content": answers[side]["reply"]}] for side in _SIDES
        }
        own.unsent_pictures = 0
        yield draw(own, cut_off=[side for side in _SIDES if answers[side]["stop"] == "length"]), gr.skip()

    tab.select(set_controls, visit, [run, checkpoint, talk], **QUIET)
    run.select(choose_run, [visit, run], [run, checkpoint, talk], **QUIET)
    gr.on([clear.click, checkpoint.select], forget, visit, talk, **QUIET)
    talk.upload(attach, visit, talk, **QUIET)
    gr.on([send.click, message.submit], ask, [visit, checkpoint, message], [talk, message], show_progress="hidden")
