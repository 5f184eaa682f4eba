"""Writes a job's choices as the protocol's responses, whole or as the chunks of a stream."""

import json
import time
import uuid
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from etude.rollout.endpoint.jobs import Choice, TokenLogprob
from etude.types import Message

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Response:
    def __init__(self, model: str, *, chat: bool) -> None:
        self._chat = chat
        self._head = {"id": f"{'chat' * chat}cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._sent: dict[tuple[int, str], str] = {}
        """Maps a choice's index and a field of its message to the text that has been streamed."""

    def whole(self, choices: Sequence[Choice]) -> dict[str, Any]:
        entries = [self._entry(choice, "message", choice.message) for choice in sorted(choices, key=lambda c: c.index)]
        kind = "chat.completion" if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": entries, "usage": _usage(choices)}

    def chunk(self, choice: Choice) -> dict[str, Any] | None:
        """Returns the chunk with what is new in the choice, or None if nothing is."""
        delta: Message = {} if (choice.index, "content") in self._sent else {"role": "assistant"}
        for field in ("reasoning_content", "content"):
            text, sent = choice.message.get(field) or "", self._sent.setdefault((choice.index, field), "")
            if len(text) > len(sent) and text.startswith(sent):
                delta[field], self._sent[choice.index, field] = text[len(sent) :], text
            elif choice.finish_reason and not sent.startswith(text):  # what seemed to be the answer was a thought
                delta[field] = text
        if calls := choice.message.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        return self._as_chunk([self._entry(choice, "delta", delta)]) if delta or choice.finish_reason else None

    def usage_chunk(self, choices: Sequence[Choice]) -> dict[str, Any]:
        return self._as_chunk([]) | {"usage": _usage(choices)}

    def _as_chunk(self, entries: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"object": "chat.completion.chunk" if self._chat else "text_completion", "choices": entries}

    def _entry(self, choice: Choice, key: str, message: Message) -> dict[str, Any]:
        entry: dict[str, Any] = {"index": choice.index, "finish_reason": choice.finish_reason, "logprobs": None}
        if choice.logprobs is not None:
            entry["logprobs"] = (_chat_logprobs if self._chat else _text_logprobs)(choice.logprobs)
        return entry | ({key: _for_the_client(message)} if self._chat else {"text": message.get("content", "")})


def _for_the_client(message: Message) -> Message:
    message = dict(message)
    if "reasoning_content" in message:
        message["reasoning"] = message["reasoning_content"]  # clients look under either name
    if calls := message.get("tool_calls"):
        message["content"] = message.get("content") or None
        message["tool_calls"] = [
            call | {"id": uuid.uuid4().hex[:9], "function": _with_json_arguments(call["function"])} for call in calls
        ]
    return message


def _with_json_arguments(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str, skipkeys=True)}


def _chat_logprobs(tokens: Sequence[TokenLogprob]) -> dict[str, Any]:
    def entry(token: str, logprob: float) -> dict[str, Any]:
        whole = None if "\ufffd" in token else list(token.encode())
        return {"token": token, "logprob": max(logprob, _LOWEST_LOGPROB), "bytes": whole}

    content = [
        entry(one.token, one.logprob) | {"top_logprobs": [entry(*other) for other in one.alternatives]}
        for one in tokens
    ]
    return {"content": content}


def _text_logprobs(tokens: Sequence[TokenLogprob]) -> dict[str, Any]:
    return {
        "tokens": [one.token for one in tokens],
        "token_logprobs": [max(one.logprob, _LOWEST_LOGPROB) for one in tokens],
        "top_logprobs": [{token: max(value, _LOWEST_LOGPROB) for token, value in one.alternatives} for one in tokens],
        "text_offset": [0, *accumulate(len(one.token) for one in tokens)][:-1],
    }


def _usage(choices: Sequence[Choice]) -> dict[str, int]:
    prompt, completion = sum(one.prompt_tokens for one in choices), sum(one.completion_tokens for one in choices)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
