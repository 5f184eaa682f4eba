"""The two faces of `etude chat`: a conversation in a terminal, and a line in, a line out for programs."""

import json
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from etude.errors import UserError
from etude.runs.display import plain
from etude.types import Message

if TYPE_CHECKING:
    from etude.chat import Chat


def converse(chat: "Chat") -> None:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 - gives `input` editing and history
        print("Type a message. /reset starts again, and Ctrl-D ends.", file=sys.stderr)
    history: list[Message] = []
    with suppress(EOFError):
        while True:
            text = input("\n> " if sys.stdin.isatty() else "").strip()
            if text == "/reset":
                history = []
            elif text:
                try:
                    history = _stream_reply(chat, [*history, {"role": "user", "content": text}])
                except UserError as error:
                    print(f"Error: {plain(str(error))} Type /reset.", file=sys.stderr)


def answer_lines(chat: "Chat") -> None:
    """A bad line gets an `error`, and the next line is still served."""
    history: list[Message] = []
    for line in filter(str.strip, sys.stdin):
        try:
            messages = _read_request(line, history)
            episode = chat.reply(messages)
            history = _with_reply(messages, episode.reply)
            answer = {"reply": episode.reply, "stop": episode.stop, "tokens": episode.action_count}
        except UserError as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)


def _stream_reply(chat: "Chat", messages: list[Message]) -> list[Message]:
    shown = 0

    def show(text: str) -> None:
        nonlocal shown
        print(plain(text[shown:]), end="", flush=True)
        shown = max(shown, len(text))

    episode = chat.reply(messages, lambda text: show(text.rstrip("\ufffd")))  # a character may be half written
    show(episode.reply)
    print(flush=True)
    if episode.stop == "length":
        print("(cut off at rollout.max_new_tokens)", file=sys.stderr)
    return _with_reply(messages, episode.reply)


def _with_reply(messages: list[Message], reply: str) -> list[Message]:
    asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    return [*asked, {"role": "assistant", "content": reply}]


def _read_request(line: str, history: list[Message]) -> list[Message]:
    request: Any = line.strip()
    if request.startswith(("{", '"')):
        try:
            request = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UserError(f"This line is not valid JSON: {error}.") from None
    if isinstance(request, dict) and "messages" not in request:
        request = request.get("prompt")
    messages = (
        [*history, {"role": "user", "content": request}] if not isinstance(request, dict) else request["messages"]
    )
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise UserError('Send {"prompt": "text"}, or {"messages": [{"role": "user", "content": "text"}]}.')
    return messages


def _is_message(value: Any) -> bool:
    if not (isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))):
        return False
    return not any("\ud800" <= character <= "\udfff" for character in value["content"])  # no tokenizer takes these
