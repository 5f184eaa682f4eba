"""Finds out what a chat template can write of tools, calls and results, and writes the rest in its place."""

import json
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, TypeAlias

from etude.chat import tool_prompt
from etude.chat.parsing import ReplyParser
from etude.chat.reply_format import ReplyFormat, reasoning_of
from etude.chat.template import ChatTemplate
from etude.chat.tool_schemas import Schema, read_schemas
from etude.errors import UnusableRow
from etude.types import Message

_Arguments: TypeAlias = Literal["object", "text"]

_VALUE = "value"
_SAMPLE = {"name": "name", "arguments": {"argument": _VALUE}}
_PARAMETERS = {"type": "object", "properties": {"argument": {"type": "string", "description": "An argument."}}}
_TOOLS = read_schemas({"name": "name", "description": "A tool to look for.", "parameters": _PARAMETERS})
_PREAMBLE, _RESULT = "a remark to look for", "a result to look for"


class ToolFormat:
    def __init__(
        self, template: ChatTemplate, reply_format: ReplyFormat, parser: ReplyParser, must_parse: bool
    ) -> None:
        """With `must_parse`, a form of the template's own is used only if Etude can read it."""
        self._template, self._reply_format, self._parser = template, reply_format, parser
        self._must_parse = must_parse

    def render(self, messages: list[Message], tools: Sequence[Schema], *, finished: bool = False) -> str:
        """Renders the messages and the tools. Raises whatever the template raises."""
        if tools or any(message.get("tool_calls") for message in messages):
            messages = self._adapted(messages)
        if tools and not self.lists_tools:
            has_system = self._template.takes_system
            messages, tools = tool_prompt.with_listing(messages, tools, self.example, has_system=has_system), ()
        elif tools and self._lists_in_system_message:
            messages, tools = _with_tools_in_system_message(messages, tools), ()
        return self._template.applied(messages, tools, finished=finished)

    @property
    def lists_tools(self) -> bool:
        """True if the template lists the tools itself, and Etude knows the form of the model's calls."""
        return bool(self._listing) and (self.writes_calls or self._writer is not tool_prompt.in_tags)

    @property
    def writes_calls(self) -> bool:
        return self._arguments is not None

    @cached_property
    def parses_calls(self) -> bool:
        """True if Etude can read calls in the form that is used."""
        return not self._arguments or self._reads_back(self._arguments)

    @cached_property
    def example(self) -> str:
        """Returns the text of a sample call, in the form that the model is prompted and trained in."""
        if not self.writes_calls:
            return self._writer([_SAMPLE])
        text = self._reply_format.alone(self.calling(self._sample_call()), _TOOLS)
        return self._parser.text_of(self._template.tokenizer.encode(text, add_special_tokens=False)).strip()

    def calling(self, message: Message, arguments: _Arguments | None = None) -> Message:
        """Returns an assistant's message with its tool calls in the shape that the template takes."""
        calls = [call.get("function", call) for call in message["tool_calls"]]
        calls = [{"name": call["name"], "arguments": call.get("arguments") or {}} for call in calls]
        if not (arguments or self._arguments):
            gap = "" if tool_prompt.ends_a_line(message["content"]) else "\n"
            content = tool_prompt.joined(message["content"], self._writer(calls), gap)
            return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}
        if (arguments or self._arguments) == "text":
            calls = [call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)} for call in calls]
        # Mistral's templates insist on ids of nine characters.
        ids = [call.get("id") or f"call{index:05}" for index, call in enumerate(message["tool_calls"])]
        fields = [{"id": id_, "type": "function", "function": call} for id_, call in zip(ids, calls, strict=True)]
        content = message["content"]
        if tool_prompt.is_empty(content) or not (
            arguments or self._shows_preamble(thinking=bool(reasoning_of(message)))
        ):
            content = ""
        return message | {"content": content, "tool_calls": fields}

    def check_calls(self, messages: Sequence[Message]) -> None:
        """Raises `UnusableRow` if a message makes several calls, and the template would refuse or drop some."""
        if any(len(message.get("tool_calls") or ()) > 1 for message in messages) and not self._takes_parallel_calls:
            raise UnusableRow("a turn has several tool calls, and the chat template writes only one")

    @cached_property
    def _takes_parallel_calls(self) -> bool:
        twice = self._sample_call() | {"tool_calls": [{"function": _SAMPLE}] * 2}
        once, both = (self._reply_format.alone(self.calling(one), _TOOLS) for one in (self._sample_call(), twice))
        return both.count(_VALUE) > once.count(_VALUE)

    def _adapted(self, messages: list[Message]) -> list[Message]:
        adapted: list[Message] = []
        for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
            if not is_result:
                adapted += [self.calling(message) if message.get("tool_calls") else message for message in run]
            elif adapted and (calls := adapted[-1].get("tool_calls")) and self.parses_calls:
                adapted += [_answering(calls[min(at, len(calls) - 1)]) | result for at, result in enumerate(run)]
            elif (self.writes_calls or self.lists_tools) and self._template.shows_later("tool"):
                adapted += run
            else:
                adapted.append(tool_prompt.as_user_message(list(run)))
        return adapted

    @cached_property
    def _arguments(self) -> _Arguments | None:
        """Returns whether the template takes a call's arguments as an object or as JSON text.

        Returns None if it writes no call, or none that can be used.
        """
        forms: tuple[_Arguments, ...] = ("object", "text")
        written = [form for form in forms if self._writes_a_call(form)]
        return next(filter(self._reads_back, written), None if self._must_parse or not written else written[0])

    def _writes_a_call(self, form: _Arguments) -> bool:
        return _VALUE in self._reply_format.alone(self.calling(self._sample_call(), form), _TOOLS)

    def _reads_back(self, form: _Arguments) -> bool:
        """True if a call that the template writes can be parsed again, and the result that follows it is shown."""
        call = self.calling(self._sample_call(), form)
        result = _answering(call["tool_calls"][0]) | self._template.message("tool", _RESULT)
        shown = self._template.tried([*self._template.probe("user"), call, result], _TOOLS)
        return [one["function"] for one in self._parsed(call).get("tool_calls", [])] == [_SAMPLE] and _RESULT in shown

    def _shows_preamble(self, *, thinking: bool) -> bool:
        """True if a message may hold content beside its calls. Some templates drop it, or put it after the results."""
        return not self.parses_calls or _PREAMBLE in self._with_preamble.get("content" if thinking else "anywhere", "")

    @cached_property
    def _with_preamble(self) -> dict[str, str]:
        parsed = self._parsed(self.calling(self._sample_call(_PREAMBLE), self._arguments))
        content = parsed["content"] if "tool_calls" in parsed else ""
        return {"content": content, "anywhere": content + reasoning_of(parsed)}

    @cached_property
    def _listing(self) -> str:
        """Returns a prompt in which the template lists a sample tool, or empty text if it lists none."""
        asked = self._template.probe("user")
        prompts = (
            self._template.tried(asked, _TOOLS),
            self._template.tried(_with_tools_in_system_message(asked, _TOOLS)),
        )
        return next((text for text in prompts if _TOOLS[0]["function"]["description"] in text), "")

    @cached_property
    def _lists_in_system_message(self) -> bool:
        return self._listing != self._template.tried(self._template.probe("user"), _TOOLS)

    @cached_property
    def _writer(self) -> tool_prompt.CallWriter:
        known = (writer for sign, writer in tool_prompt.WRITERS.items() if sign in self._listing)
        return next(known, tool_prompt.in_tags)

    def _sample_call(self, content: str = "") -> Message:
        return self._template.message("assistant", content) | {"tool_calls": [{"function": _SAMPLE}]}

    def _parsed(self, reply: Message) -> Message:
        tokenizer = self._template.tokenizer
        prompt = self._template.tried(self._template.probe("user"), _TOOLS)
        start = prompt.removesuffix(self._reply_format.thought_marks_ending(prompt))
        text = self._reply_format.alone(reply, _TOOLS)
        before, tokens = (tokenizer.encode(one, add_special_tokens=False) for one in (start, text))
        return self._parser.message_of(self._parser.reply_of(before, tokens), _TOOLS)


def _answering(call: dict[str, Any]) -> Message:
    return {"tool_call_id": call["id"], "name": call["function"]["name"]}


def _with_tools_in_system_message(messages: list[Message], tools: Sequence[Schema]) -> list[Message]:
    """Phi-4 reads the tools as JSON text, from a field of the system message."""
    field = {"tools": json.dumps([tool["function"] for tool in tools], ensure_ascii=False)}
    if messages[0]["role"] == "system":
        return [messages[0] | field, *messages[1:]]
    return [{"role": "system", "content": "You are a helpful assistant with some tools."} | field, *messages]
