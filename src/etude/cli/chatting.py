"""The two modes of `etude chat`: a conversation in a terminal, and JSON lines for programs."""

import io
import json
import math
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from etude.chat.image_marks import MARK, placed
from etude.errors import UserError
from etude.images.image_ref import ImageRef
from etude.runs.display import plain
from etude.types import Episode, Message

if TYPE_CHECKING:
    from etude.api.chat import Chat

_SECONDS_BETWEEN_LINES = 0.05


class _Stopped(Exception):
    """Ends a streamed reply early. Its argument is the turns so far."""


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
            request = _parsed(line)
            asked = _read_request(request, history, chat)
            if request.get("stream"):
                answer = _stream_turns(chat, asked, str(request.get("stop_file") or ""))
            else:
                answer = _answer_of(chat.reply(asked.messages, asked.images))
            history = asked.answered(answer["reply"])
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


def _stream_turns(chat: "Chat", asked: _Conversation, stop_file: str) -> dict[str, Any]:
    """Prints the reply's turns as they grow, until it ends or `stop_file` exists, and returns the whole answer."""
    printed_at = -math.inf

    def show(turns: list[Message]) -> None:
        nonlocal printed_at
        if os.path.exists(stop_file):  # noqa: PTH110 - this takes any text
            raise _Stopped(turns)
        if time.monotonic() - printed_at >= _SECONDS_BETWEEN_LINES:
            print(json.dumps({"turns": turns}), flush=True)
            printed_at = time.monotonic()

    try:
        episode, turns = chat.reply_in_turns(asked.messages, asked.images, show)
    except _Stopped as stopped:
        (turns,) = stopped.args
        return {"reply": turns[-1]["content"], "stop": "stopped", "turns": turns}
    return _answer_of(episode) | {"turns": turns}


def _answer_of(episode: Episode) -> dict[str, Any]:
    return {"reply": episode.reply, "stop": episode.stop, "tokens": episode.action_count}


def _parsed(line: str) -> dict[str, Any]:
    request: Any = line.strip()
    if request.startswith(("{", '"')):
        try:
            request = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UserError(f"This line is not valid JSON: {error}.") from None
    return request if isinstance(request, dict) else {"prompt": request}


def _read_request(request: dict[str, Any], history: _Conversation, chat: "Chat") -> _Conversation:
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
