"""Tells a model's thinking apart from what it says."""

import re
from dataclasses import dataclass

THOUGHT_TAG = re.compile(r"</?(?:think|thinking|thought|reasoning|seed:think)>|\[/?THINK\]")
_PROMPTED_TAGS = ("<thinking>", "<thought>", "<reasoning>")
"""A prompt asks for these tags, so a model that was not trained on them may go on to `<answer>` without closing one."""


@dataclass(frozen=True)
class SplitReply:
    said: str
    """This is the last text that stands outside any thought. It is empty if the reply is only thinking."""
    all_said: str
    """This is all the text that stands outside any thought, which is more than `said` if a thought interrupts it."""
    thinking: str
    """This is the text of the finished thoughts."""
    unfinished_at: int | None
    """This is the index of the tag that opens a thought which is never closed, or None if there is no such thought."""


def split_thoughts(reply: str) -> SplitReply:
    """Splits a reply at its thinking tags. A closing tag with no opening one ends a thought that the prompt opened."""
    said, thoughts, start = list[str](), [], 0
    opened: re.Match[str] | None = None
    for tag in THOUGHT_TAG.finditer(reply):
        if tag[0][1] == "/":
            if opened is None or _name(opened) == _name(tag) or opened[0] in _PROMPTED_TAGS:
                thoughts.append(reply[start : tag.start()])
                opened, start = None, tag.end()
        elif opened is None and not reply.endswith(("`", '"', "'"), 0, tag.start()):  # A quoted tag is only mentioned.
            said.append(reply[start : tag.start()])
            opened, start = tag, tag.end()
    if opened and opened[0] in _PROMPTED_TAGS and (answer := reply.find("<answer>", start)) >= 0:
        thoughts.append(reply[start:answer])
        opened, start = None, answer
    if opened is None:
        said.append(reply[start:])
    said = [text for text in said if text.strip()] or [""]
    return SplitReply(said[-1], "".join(said), "\n".join(thoughts), opened.start() if opened else None)


def after_thinking(reply: str) -> str:
    """Returns what a reply says outside its thoughts, finished or not."""
    return split_thoughts(reply).said


def _name(tag: re.Match[str]) -> str:
    return tag[0].replace("/", "")
