"""Turns a chat request into a prompt, and a sampled reply into the message that the client gets."""

import re
from collections.abc import Sequence
from typing import Any

from etude.chat.prompts import Prompt, PromptRenderer
from etude.chat.tool_schemas import Schema, properties_by_name
from etude.data.formats.messages import is_image_part, read_messages
from etude.data.rows import RowError
from etude.engines.interface import Completion
from etude.errors import UserError
from etude.images.decoding import BadImage
from etude.images.finding import Finder
from etude.images.image_ref import ImageRefs
from etude.rollout.endpoint.requests import MOST_IMAGES, ApiError, ChatRequest
from etude.types import Message, Task

_MAY_OPEN_A_TAG = re.compile(r"(?:[<\[][^\s<>\[\]]{0,16}|\ufffd+)\Z")
_MAY_OPEN_A_CALL = re.compile(r"[<\[{`]|\A\s*[\w.-]*(?:\(|\Z)")


def task_and_prompt(request: ChatRequest, renderer: PromptRenderer, limit: int) -> tuple[Task, Prompt]:
    """Renders the request as the run's prompts are, but never truncates it.

    `limit` is the most tokens that a prompt and its reply may have.
    """
    try:
        messages = [_with_known_role(message) for message in read_messages(request.messages, "messages")]
        extra = {"tools": None if request.tool_choice == "none" else request.tools}
        is_lone = [message["role"] for message in messages] == ["user"] and not extra["tools"]
        task = Task(messages[0]["content"] if is_lone else messages, None, _images(request), extra, "messages")
        # This count gives up early on a text that is far too long. A short one is spared being rendered twice.
        if (
            len(str([messages, extra])) > limit
            and (length := renderer.count_tokens([renderer.whole_text(task)])[0]) >= limit
        ):
            raise too_long(length, limit)
        if len((prompt := renderer.render_whole(task)).tokens) >= limit:
            raise too_long(len(prompt.tokens), limit)
        return task, prompt
    except (RowError, UserError, BadImage) as error:
        raise ApiError(str(error), param="messages") from None
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise ApiError(f"The messages or the tools have a value of the wrong kind: {error}", param="messages") from None


def too_long(length: int, limit: int) -> ApiError:
    message = f"This model's maximum context length is {limit:,} tokens, and the prompt alone has {length:,} or more."
    return ApiError(message, code="context_length_exceeded")


def finished_message(
    renderer: PromptRenderer, reply: str, tools: Sequence[Schema], sample: Completion, stops: Sequence[str]
) -> tuple[Message, str]:
    """Returns the message for a reply's text, and the reason why it ended. A reply that was cut off makes no call."""
    message = renderer.parser.message_of(before_stop(reply, stops), () if sample.stop == "length" else tools)
    return message, "length" if sample.stop == "length" else "tool_calls" if "tool_calls" in message else "stop"


def message_so_far(renderer: PromptRenderer, text: str, tools: Sequence[Schema], stops: Sequence[str]) -> Message:
    """Returns as much of an unfinished reply as the finished message is sure to begin with."""
    message = renderer.parser.message_of(_MAY_OPEN_A_TAG.sub("", settled(text, stops)))
    if properties_by_name(tools):
        message["content"] = _MAY_OPEN_A_CALL.split(message["content"])[0].rstrip()
    return message


def settled(text: str, stops: Sequence[str]) -> str:
    """Returns the text without an ending that may be half of a character, or the start of a stop string."""
    text = text.rstrip("\ufffd")
    begun = [size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size])]
    return text[: len(text) - max(begun, default=0)]


def before_stop(text: str, stops: Sequence[str]) -> str:
    """Cuts the text before its first stop string, which the protocol leaves out."""
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def _with_known_role(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _images(request: ChatRequest) -> Sequence[Any]:
    """Reads the request's images. Only data URIs are taken, so that a client cannot name a file or another server."""
    contents = (message.get("content") for message in request.messages)
    lists: Any = (content if isinstance(content, list) else [content] for content in contents)
    given = [part.get("image_url") for parts in lists for part in filter(is_image_part, parts)]
    urls = [one.get("url") if isinstance(one, dict) else one for one in given]
    if len(urls) > MOST_IMAGES:
        raise ApiError(f"A request may have {MOST_IMAGES} images.", param="messages")
    if not all(isinstance(url, str) and url.startswith("data:") for url in urls):
        raise ApiError("An image must be a data URI in an image_url part. No URL is fetched.", param="messages")
    return ImageRefs([Finder(()).image_ref(url) for url in urls]) if urls else ()
