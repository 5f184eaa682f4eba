"""Describes a model's chat format for `etude check`, by writing a sample reply in it and reading that back."""

import json
from collections.abc import Iterator
from dataclasses import replace

from etude.chat.literal_text import unguarded
from etude.chat.prompts import PromptRenderer
from etude.chat.reply_text import reply_text
from etude.errors import UnusableRow, UserError
from etude.types import Message, Task


def round_trip(renderer: PromptRenderer, task: Task, message: Message) -> tuple[str, Message]:
    """Returns the text that the model would sample to write `message`, and the message that is parsed from its tokens.

    Raises `UnusableRow` or `UserError` with the cause, if the model's format cannot hold the message.
    """
    prompt = renderer.render(task)
    text = reply_text(renderer, task, prompt, message)
    tokens = renderer.tokens_after(prompt.text, text)
    reply = renderer.parser.reply_of(prompt.tokens, tokens[:-1], prompt.prefill)
    return unguarded(text), renderer.parser.message_of(reply, renderer.tools(task))


def describe_format(renderer: PromptRenderer, task: Task) -> Iterator[str]:
    task = replace(task, prompt="A question.", images=())
    form, tools = renderer.reply_format, renderer.tools(task)
    sample: Message = {"role": "assistant", "content": "an answer"}
    marks = form.thought_marks_ending(renderer.render(task).text)
    if form.thinks and form.style.closing.strip() not in marks:
        sample["reasoning_content"] = "a thought"
    if tools:
        function = tools[0]["function"]
        arguments = dict.fromkeys(list(function["parameters"]["properties"])[:1], "a value")
        call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        sample |= {"content": "", "tool_calls": [call]}
    try:
        text, parsed = round_trip(renderer, task, sample)
    except (UnusableRow, UserError) as error:
        yield f"\nwarning: a sample reply cannot be written in this chat template: {error}"
        return
    yield f"\nA sample reply as the model would write it:\n{text}\nIt is split into:"
    yield from (f"  {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in parsed.items() if key != "role")
    if tools and not renderer.tool_format.parses_calls:
        yield "warning: calls are in the template's own form, which Etude cannot read. Rewards will see them as text."
    elif parsed["content"].strip() != renderer.parser.text_of(renderer.tokens_after("\n", sample["content"])).strip():
        yield "warning: Etude does not know this template's markup, so rewards will see it as part of the answer."
    if tools and not renderer.tool_format.lists_tools:
        whose = "the template's own" if renderer.tool_format.writes_calls else "Etude's"
        yield f"The chat template lists no tools, so Etude lists them in the prompt. Calls are in {whose} form."
