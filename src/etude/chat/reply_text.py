"""Works out the text that a model would have to sample, after a given prompt, in order to write a given message."""

import re

from etude.chat.literal_text import unguarded
from etude.chat.prompts import Prompt, PromptRenderer
from etude.chat.reply_format import reasoning_of, without_reasoning
from etude.errors import UnusableRow
from etude.types import Message, Task


def reply_text(renderer: PromptRenderer, task: Task, prompt: Prompt, reply: Message) -> str:
    """Returns the reply as it follows the prompt, with the one token that ends it. Raises `UnusableRow`."""
    form, (gap, end) = renderer.reply_format, renderer.closing(task)
    if renderer.is_bare(task) or prompt.guarded[-1]["role"] == "assistant":
        if reply.get("tool_calls"):
            raise UnusableRow("tool calls can be learned only as a turn of their own, under a chat template")
        thought = reasoning_of(reply)
        return (form.style.wrap(thought) if thought else "") + str(reply["content"]) + gap + end

    renderer.tool_format.check_calls([reply])
    reply = form.with_thought_in_place(reply)
    whole = renderer.text(task, [*prompt.guarded, reply], finished=True)
    text = whole[len(prompt.text) :] if whole.startswith(prompt.text) else ""
    opening, closing = form.style.opening.strip(), form.style.closing.strip()
    # Beside its calls, a template may leave a turn's content out. It must not leave a thought in that content out.
    said = reply["content"].rpartition(closing)[0] if reply.get("tool_calls") else reply["content"]
    leaves_thought_open = prompt.prefill.strip() == opening and (closing not in text or text.startswith(opening))
    if not text or leaves_thought_open or not all(part.strip() in text for part in (reasoning_of(reply), said)):
        text = _assembled(renderer, task, prompt, reply)
    if not reply.get("tool_calls"):
        return (text[: text.rindex(end)] if end and end in text else text.rstrip() + gap) + end

    ends = [token for token in (form.call_end if renderer.tool_format.writes_calls else None, end) if token]
    written = next((token for token in ends if token in text), None)
    text = text[: text.rindex(written)] + written if written else text.rstrip() + "".join(ends[:1])
    if renderer.tool_format.parses_calls:
        _check_calls(renderer, task, prompt, text, reply)
    return text


def _assembled(renderer: PromptRenderer, task: Task, prompt: Prompt, reply: Message) -> str:
    """Puts a reply together from its thought and the rest, where the template does not write it after this prompt.

    Many templates open a thought in the prompt that a finished conversation lacks, or drop a finished turn's thought.
    """
    form, (gap, end) = renderer.reply_format, renderer.closing(task)
    if form.style.in_channels:
        return renderer.alone(task, reply)
    opening, closing = form.style.opening.strip(), form.style.closing.strip()
    thought, said = reasoning_of(reply), reply["content"]
    marks = form.thought_marks_ending(prompt.text) or prompt.prefill
    is_open = bool(marks) and closing not in marks
    start = form.style.opening
    inline = re.match(rf"(?s)\s*({re.escape(opening)}\n*)?(.*?{re.escape(closing)}\s*)", said)
    if thought:
        thought += form.thought_closing
    elif inline and (inline[1] or is_open):
        start, thought, said = inline[1] or start, inline[2], said[inline.end() :]
    rest = renderer.alone(task, without_reasoning(reply) | {"content": said})
    if not reply.get("tool_calls") and said.strip() not in rest:
        rest = said + gap + end
    if is_open:
        return (thought or form.thought_closing) + rest
    if marks and thought.replace(closing, "").strip():
        switch = renderer.template.thinking_switch
        remedy = f". To learn it, set data.chat_template_kwargs to {{{switch}: true}}" if switch else ""
        raise UnusableRow(f"a reply has reasoning, but the chat template closes the thought in the prompt{remedy}")
    return (start + thought if thought and not marks else "") + rest


def _check_calls(renderer: PromptRenderer, task: Task, prompt: Prompt, text: str, reply: Message) -> None:
    wanted = [call.get("function", call)["name"] for call in reply["tool_calls"]]
    tools = [*renderer.tools(task)] or [{"function": {"name": one, "parameters": {"properties": {}}}} for one in wanted]
    tokens = renderer.tokens_after(prompt.text, text)
    parsed = renderer.parser.message_of(renderer.parser.reply_of(prompt.tokens, tokens, prompt.prefill), tools)
    found = [call["function"]["name"] for call in parsed.get("tool_calls", ())]
    if found != list(map(unguarded, wanted)):
        raise UnusableRow("a tool call cannot be read back from the text that the chat template writes for it")
