"""Lists the ways in which models mark their thinking, and translates each to the `<think>` tags that rewards read."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from etude.chat.thoughts import THOUGHT_TAG


@dataclass(frozen=True)
class ThoughtStyle:
    sign: str
    """A chat template uses this style if its source holds this text."""
    opening: str
    closing: str
    markers: tuple[str, ...] = ()
    """`translate` reads these tokens, and none of them is left in its result."""
    translate: Callable[[str], str] = str
    """Turns a reply as the model wrote it into text with thinking tags."""
    in_channels: bool = False
    """True if a reply is a series of parts, each with a header that marks it as a thought, an answer or a call."""

    def wrap(self, thought: str) -> str:
        return f"{self.opening}{thought}{self.closing}"


def style_of(template_source: str) -> ThoughtStyle:
    return next((style for style in _STYLES if style.sign in template_source), THINK)


def _thought(text: str, *, finished: bool) -> str:
    return f"<think>{THOUGHT_TAG.sub('', text)}{'</think>' * finished}"  # a tag inside it must not end it


def _from_harmony(reply: str) -> str:
    """Reads parts like `<|channel|>analysis<|message|>…<|end|>`, and their variant with recipients for channels."""
    texts = []
    for part in reply.split("<|start|>"):
        header, has_body, body = part.partition("<|message|>")
        if not has_body:  # this is a header that was cut off, or text with no header at all
            is_header = "<|channel|>" in part or re.fullmatch(r"assistant|(?:assistant)? to=\S*", part)
            header, body = ("analysis" if is_header else ""), ("" if is_header else part)
        body, *ended = re.split(r"<\|(?:end|eom)\|>", body)
        recipient = found[1] if (found := re.search(r"to=(?:functions\.)?([\w.-]+)", header)) else "user"
        if recipient not in ("user", "self"):
            as_json = f'<tool_call>{{"name": {json.dumps(recipient)}, "arguments": {body}}}</tool_call>'
            texts.append(body if "function_calls>" in body[:30] else as_json)
        elif recipient == "self" or "analysis" in header:
            texts.append(_thought(body, finished=bool(ended)) if has_body else "")
        else:
            texts.append(body)
    return "".join(texts)


def _from_content_marks(reply: str) -> str:
    """Reads parts like `<|content_thinking|>…<|end_message|>`."""
    texts = []
    for part in reply.split("<|message_model|>"):
        body, ended, _ = part.partition("<|end_message|>")
        if "<|content_invoke_tool_json|>" in body:
            texts.append(f"<tool_call>{body.partition('<|content_invoke_tool_json|>')[2]}</tool_call>")
        else:
            texts.append(_thought(body, finished=bool(ended)) if "<|content_thinking|>" in body else body)
    return "".join(texts)


def _between(opening: str, closing: str) -> Callable[[str], str]:
    pattern = re.compile(f"{opening}(.*?)({re.escape(closing)}|\\Z)", re.DOTALL)

    def translate(reply: str) -> str:
        return pattern.sub(lambda found: _thought(found[1], finished=bool(found[2])), reply)

    return translate


_HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|eom|>")
_CONTENT = ("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>")

THINK = ThoughtStyle("</think>", "<think>\n", "\n</think>\n\n")
_STYLES = (
    # gpt-oss
    ThoughtStyle(
        "<|channel|>analysis",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        _HARMONY,
        _from_harmony,
        in_channels=True,
    ),
    # Muse
    ThoughtStyle(
        "to=self", " to=self<|message|>", "<|eom|><|start|>assistant", _HARMONY, _from_harmony, in_channels=True
    ),
    # Inkling
    ThoughtStyle(
        "<|content_thinking|>",
        "<|content_thinking|>",
        "<|end_message|><|message_model|>",
        (*_CONTENT, "<|message_model|>", "<|end_message|>"),
        _from_content_marks,
        in_channels=True,
    ),
    # Gemma 4
    ThoughtStyle(
        "<|channel>",
        "<|channel>thought\n",
        "\n<channel|>",
        ("<|channel>", "<channel|>"),
        _between(r"<\|channel>(?:thought\n?)?", "<channel|>"),
    ),
    # Command A
    ThoughtStyle(
        "<|START_THINKING|>",
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        _between(r"<\|START_THINKING\|>", "<|END_THINKING|>"),
    ),
    # Mistral
    ThoughtStyle("[/THINK]", "[THINK]", "[/THINK]"),
    # Seed
    ThoughtStyle("seed:think", "<seed:think>", "</seed:think>"),
)
