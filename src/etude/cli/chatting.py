"""The two modes of `etude chat`: a conversation in a terminal, and JSON lines for programs."""

import io
import json
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from etude.chat.image_marks import MARK, placed
from etude.errors import UserError
from etude.images.image_ref import ImageRef
from etude.runs.display import plain
from etude.types import Message

if TYPE_CHECKING:
    from etude.api.chat import Chat


@dataclass(frozen=True)
class _Conversation:
    messages: tuple[Message, ...] = ()
    images: tuple[ImageRef, ...] = ()

    def asking(self, text: str, images: list[ImageRef]) -> Self:
        content = text if MARK in text else MARK * len(images) + text
        return type(self)((*self.messages, {"role": "user", "content": content}), (*self.images, *images))

    def answered(self, reply: str) -> Self:
        asked = self.messages[:-1] if self.messages[-1]["role"] == "assistant" else self.messages
        return type(self)((*asked, {"role": "assistant", "content": reply}), self.images)


def converse(chat: "Chat") -> None:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 - gives `input` editing and history
        print("Type a message. /image PATH adds an image to it, /reset starts again, Ctrl-D ends.", file=sys.stderr)
    history = _Conversation()
    waiting: list[ImageRef] = []
    with suppress(EOFError):
        while True:
            text = input("\n> " if sys.stdin.isatty() else "").strip()
            try:
                if text == "/reset":
                    history, waiting = _Conversation(), []
                elif text.startswith("/image "):
                    waiting.append(chat.image_ref(text.removeprefix("/image ").strip(" '\"")))
                elif text:
                    history, waiting = _stream_reply(chat, history.asking(text, waiting)), []
            except UserError as error:
                print(f"Error: {plain(str(error))} To start again, type /reset.", file=sys.stderr)


def answer_lines(chat: "Chat") -> None:
    """Answers each line of standard input with a line of JSON. A bad line gets an `error`, and serving goes on."""
    history = _Conversation()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8")  # JSON is UTF-8, whatever the locale
    for line in filter(str.strip, sys.stdin):
        try:
            asked = _read_request(line, history, chat)
            episode = chat.reply(asked.messages, asked.images)
            history = asked.answered(episode.reply)
            answer = {"reply": episode.reply, "stop": episode.stop, "tokens": episode.action_count}
        except UserError as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)


def _stream_reply(chat: "Chat", asked: _Conversation) -> _Conversation:
    shown = 0

    def show(text: str) -> None:
        nonlocal shown
        print(plain(text[shown:]), end="", flush=True)
        shown = max(shown, len(text))

    # The last character may be incomplete, since one character can span several tokens.
    episode = chat.reply(asked.messages, asked.images, lambda text: show(text.rstrip("\ufffd")))
    show(episode.reply)
    print(flush=True)
    if episode.cut_off:
        print("(cut off at rollout.max_new_tokens)", file=sys.stderr)
    return asked.answered(episode.reply)


def _read_request(line: str, history: _Conversation, chat: "Chat") -> _Conversation:
    request: Any = line.strip()
    if request.startswith(("{", '"')):
        try:
            request = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UserError(f"This line is not valid JSON: {error}.") from None
    request = request if isinstance(request, dict) else {"prompt": request}
    messages = request.get("messages", [{"role": "user", "content": request.get("prompt")}])
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise UserError('Send {"prompt": "text"}, or {"messages": [{"role": "user", "content": "text"}]}.')
    given = request.get("images") or []
    images = [chat.image_ref(one) for one in (given if isinstance(given, list) else [given])]
    if "messages" in request:
        with suppress(ValueError):  # the renderer will report this error
            messages = placed(messages, len(images), ())  # place the images now, so that later ones do not move them
        return _Conversation(tuple(messages), tuple(images))
    return history.asking(request["prompt"], images)


def _is_message(value: Any) -> bool:
    if not (isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))):
        return False
    # no tokenizer accepts lone surrogates
    return not any("\ud800" <= character <= "\udfff" for character in value["content"])
