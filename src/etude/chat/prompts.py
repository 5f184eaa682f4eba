"""Turns a task into exactly the text and tokens that the model sees."""

import hashlib
import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.chat.format_prompt import FormatPrompt
from etude.chat.image_marks import MARK, ImageSpelling, as_parts, cut_around_marks, placed
from etude.chat.literal_text import (
    guarded_message,
    unguarded_messages,
    with_texts_changed,
)
from etude.chat.parsing import ReplyParser
from etude.chat.prefill import prefill_of
from etude.chat.reply_format import ReplyFormat
from etude.chat.template import ChatTemplate
from etude.chat.text_encoder import TextEncoder
from etude.chat.token_finders import TokenFinders
from etude.chat.tool_format import ToolFormat
from etude.chat.tool_schemas import Schema, tools_of
from etude.config.data import CHAT_TEMPLATE_MODES, DataConfig
from etude.errors import UserError
from etude.images.decoding import BadImage
from etude.images.finding import image_refs_of
from etude.images.image_ref import ImageRef
from etude.system.text import read_text
from etude.types import Message, Task, as_messages

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Text of more characters than this for each allowed token cannot fit, so the rest of it is never tokenized.
_CHARACTERS_PER_TOKEN_BOUND = 256

TEXT_ONLY = "The model at model.path reads text only. Choose a vision-language model, or remove the images."


@dataclass(frozen=True)
class Prompt:
    guarded: tuple[Message, ...]
    """These are the `messages`, with a break in each special token's spelling that is to stay text."""
    text: str
    """This is the rendered prompt, with those breaks in it."""
    tokens: tuple[int, ...]
    """These are the tokens of `text`, after one BOS if the model uses one. They are never empty."""
    prefill: str
    """The prompt may end with this start of the reply: an open thinking tag, or an assistant message to continue."""
    images: tuple[ImageRef, ...] = ()
    """The images are resized to the pixel bounds.

    `text` has one placeholder for each, which `tokens` expands in full.
    """

    @cached_property
    def messages(self) -> tuple[Message, ...]:
        """These are the messages after the system prompt, `format_prompt` and any truncation are applied."""
        return unguarded_messages(self.guarded)


class PromptRenderer(TextEncoder):
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        config: DataConfig,
        images: ImageSpelling | str = TEXT_ONLY,
        tools: Sequence[Schema] = (),
    ) -> None:
        """Sets up rendering for a model.

        If the model takes no images, `images` is a message that says why. `tools` are JSON schemas.
        """
        self._spelling = None if isinstance(images, str) else images
        self._why_no_images = images if isinstance(images, str) else ""
        super().__init__(tokenizer)
        self._config, self.max_length = config, config.max_prompt_length
        self._format_source = _read_setting("format_prompt", config.format_prompt) if config.format_prompt else None
        self._format = None if self._format_source is None else FormatPrompt(self._format_source, config.format_prompt)
        self.format_columns = self._format.columns if self._format else frozenset()
        """These are the columns that `data.format_prompt` names."""
        self._own_template = None
        if config.chat_template not in CHAT_TEMPLATE_MODES:
            self._own_template = _read_setting("chat_template", config.chat_template)
        self.has_template = bool(self._own_template or tokenizer.chat_template)
        if config.chat_template not in ("auto", "off") and not self.has_template:
            raise UserError(
                f"data.chat_template is {config.chat_template}, but that gives no chat template. "
                "Name a Jinja file that holds one, or set it to auto."
            )
        self.template = ChatTemplate(tokenizer, self._own_template, config)
        self.reply_format = ReplyFormat(self.template)
        self.parser = ReplyParser(tokenizer, self.reply_format.style)
        self.tool_format = ToolFormat(self.template, self.reply_format, self.parser, must_parse=bool(tools))
        self._tools = list(tools)

    def render(self, task: Task) -> Prompt:
        """Returns the task's prompt. Under `overlong: drop`, a long one is returned whole for the caller to drop."""
        prompt = self.render_whole(task)
        limit = self._config.max_prompt_length
        if len(prompt.tokens) <= limit or self._config.overlong == "drop":
            return prompt
        if self._config.overlong == "truncate":
            return self.truncate(task)
        raise self.overlong_error(task, len(prompt.tokens))

    def render_whole(self, task: Task) -> Prompt:
        """Returns the task's prompt, however long it is."""
        return self._prompt(task, _messages_of(task))

    def up_to(self, task: Task, messages: list[Message], whole: Prompt) -> Prompt:
        """Returns the prompt for an earlier or later turn of a conversation that was rendered as `whole`."""
        images = whole.images[: sum(message["content"].count(MARK) for message in messages)]
        return self._tokenized(task, messages, images)

    def tokens(self, task: Task, text: str, images: Sequence[ImageRef]) -> tuple[int, ...]:
        """Tokenizes a whole rendered prompt, with its image placeholders expanded."""
        return tuple(self._encode([self._with_images_expanded(task, text, images)])[0])

    def as_typed(self, task: Task, messages: Sequence[Message]) -> list[Message]:
        """Returns a row's messages with breaks that keep any special tokens typed in them as text.

        Thinking tags stay tokens, and so does whatever an assistant could write without ending its turn. A bare prompt
        keeps all its tokens, since typing them is the only way to give it any.
        """
        if self.is_bare(task):
            return list(messages)
        by_assistant, by_others = self.finders.typed
        return [guarded_message(m, by_assistant if m["role"] == "assistant" else by_others) for m in messages]

    @cached_property
    def finders(self) -> TokenFinders:
        return TokenFinders(self._tokenizer, self.template, (*self.image_tokens, MARK) if self._spelling else ())

    def tools(self, task: Task) -> list[Schema]:
        """Returns the JSON schemas of the tools that the task is shown."""
        try:
            return tools_of(task, self._tools)
        except ValueError as error:
            raise _task_error(task, f"{error}. Fix the row, or rename the column.") from None

    def shows_later(self, task: Task, role: str) -> bool:
        """True if the model would see a message of this role after its reply."""
        return (role == "tool" and bool(self.tools(task))) or self.template.shows_later(role)

    def alone(self, task: Task, reply: Message) -> str:
        """Returns what the template writes for a reply that follows one question, from the start of its turn."""
        (reply,) = self._for_template(task, [reply])
        reply = self.tool_format.calling(reply) if reply.get("tool_calls") else reply
        return self.reply_format.alone(reply, self.tools(task) if self.tool_format.writes_calls else ())

    def closing(self, task: Task) -> tuple[str, str]:
        """Returns the text between a reply's last word and its end token, and that token."""
        return ("", self._tokenizer.eos_token or "") if self.is_bare(task) else self.reply_format.closing

    @property
    def own_sources(self) -> tuple[str | None, str | None]:
        """Returns the contents of the files that `data.chat_template` and `data.format_prompt` name."""
        return self._own_template, self._format_source

    @property
    def image_tokens(self) -> tuple[str, ...]:
        return self._spelling.reserved if self._spelling else ()

    def without_format_prompt(self) -> "PromptRenderer":
        """Returns a renderer with no `format_prompt` and no length limit, for prompts that are not the run's tasks."""
        config = self._config.model_copy(update={"format_prompt": None, "overlong": "drop"})
        return PromptRenderer(self._tokenizer, config, self._spelling or self._why_no_images)

    @property
    def stop_tokens(self) -> frozenset[int]:
        return self.reply_format.stop_tokens

    @property
    def takes_images(self) -> bool:
        return self._spelling is not None

    def overlong_error(self, task: Task, length: int) -> UserError:
        return _task_error(
            task,
            f"the prompt has {length:,} tokens, and data.max_prompt_length is {self._config.max_prompt_length:,}. "
            f"Raise it, {'lower data.max_pixels, ' * bool(task.images)}or set data.overlong to drop or truncate.",
        )

    def whole_text(self, task: Task) -> str:
        """Returns the full text that would be tokenized for the task, before any truncation."""
        return self._with_images_expanded(
            task, self.text(task, self._formatted(task, _messages_of(task))), self._image_refs(task)
        )

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Returns the number of tokens in each rendered text, or a lower bound for one far beyond the limit."""
        limit = self._config.max_prompt_length
        bound = max(limit, 1024) * _CHARACTERS_PER_TOKEN_BOUND
        encoded = self._encode([text[:bound] for text in texts])
        return [
            len(tokens) if len(text) <= bound else max(len(tokens), limit + 1)
            for text, tokens in zip(texts, encoded, strict=True)
        ]

    def truncate(self, task: Task) -> Prompt:
        """Cuts the ends off the longest messages until the prompt fits. The templates' own text stays whole."""
        messages = _messages_of(task)
        limit = self._config.max_prompt_length
        longest = max(len(message["content"]) for message in messages)
        shorten = cut_around_marks if task.images else lambda text, size: text[:size]
        for spared_role in ("system", None):
            best = None
            fits, too_long = 0, min(longest, limit * _CHARACTERS_PER_TOKEN_BOUND) + 1
            while too_long - fits > 1:
                size = (fits + too_long) // 2
                cut = [
                    m if m["role"] == spared_role else {**m, "content": shorten(m["content"], size)} for m in messages
                ]
                prompt = self._prompt(task, cut)
                if len(prompt.tokens) <= limit:
                    best, fits = prompt, size
                else:
                    too_long = size
            if best:
                return best
        fixed, remedy = (" and images", ", or lower data.max_pixels") if task.images else ("", "")
        problem = f"the templates{fixed} leave no room for the content within {limit:,} tokens."
        raise _task_error(task, f"{problem} Raise data.max_prompt_length{remedy}.")

    @cached_property
    def fingerprint(self) -> str:
        """Returns a hash of everything that decides the tokens of a prompt."""
        tokenizer, config = self._tokenizer, self._config
        backend = getattr(tokenizer, "backend_tokenizer", None)
        parts = [
            type(tokenizer).__name__,
            backend.to_str() if backend is not None else tokenizer.get_vocab(),
            tokenizer.special_tokens_map,
            self._bos,
            self._own_template or tokenizer.chat_template,
            config.chat_template == "off",
            self._format_source,
            self._tools,
            config.model_dump(include={"system_prompt", "chat_template_kwargs", "max_prompt_length", "overlong"}),
            self._spelling and (self._spelling.fingerprint, config.min_pixels, config.max_pixels),
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    def _prompt(self, task: Task, own_messages: list[Message]) -> Prompt:
        return self._tokenized(task, self._formatted(task, own_messages), self._image_refs(task))

    def _tokenized(self, task: Task, messages: list[Message], images: tuple[ImageRef, ...]) -> Prompt:
        text = self.text(task, messages)
        return Prompt(tuple(messages), text, self.tokens(task, text, images), prefill_of(messages, text), images)

    def _image_refs(self, task: Task) -> tuple[ImageRef, ...]:
        try:
            images = image_refs_of(task.images) if task.images else ()
        except BadImage as error:
            raise _task_error(task, str(error)) from None
        return tuple(image.bounded(self._config.min_pixels, self._config.max_pixels) for image in images)

    def _with_images_expanded(self, task: Task, text: str, images: Sequence[ImageRef]) -> str:
        if self._spelling is None:
            return text
        first, *rest = text.split(self._spelling.token)
        if len(rest) != len(images):
            problem = f"the chat template gave {len(rest)} image placeholders, but the task has {len(images)}."
            raise _task_error(task, f"{problem} Put {MARK} in a user's message, and check data.chat_template.")
        try:
            spellings = self._spelling.spell([image.size for image in images]) if images else []
        except ValueError as error:
            raise _task_error(task, f"the model's processor refuses an image: {error}") from None
        return first + "".join(spelling + after for spelling, after in zip(spellings, rest, strict=True))

    def formatted_prompt(self, task: Task) -> str | list[Message]:
        """Returns the task's prompt with `format_prompt` applied, for an agent that sends the prompt on by itself."""
        messages = list(unguarded_messages(self._with_format_prompt(task, list(as_messages(task.prompt)))))
        return messages[0]["content"] if isinstance(task.prompt, str) else messages

    def _with_format_prompt(self, task: Task, messages: list[Message]) -> list[Message]:
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not self._format or not users:
            return messages
        columns = self._format.values(task.extra)
        columns = columns if self.is_bare(task) else self._as_text(columns)
        try:
            content = self._format.render(messages[users[-1]]["content"], columns)
        except ValueError as error:
            raise _task_error(task, str(error)) from None
        return [{**m, "content": content} if index == users[-1] else m for index, m in enumerate(messages)]

    def _formatted(self, task: Task, own_messages: list[Message]) -> list[Message]:
        """Applies `format_prompt` and the system prompt, and marks where the images go."""
        messages = self.as_typed(task, own_messages)
        messages = self._with_format_prompt(task, messages)
        if self._config.system_prompt is not None and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": self._config.system_prompt})
        if self._spelling is None:
            if task.images:
                raise _task_error(task, f"the task has images. {self._why_no_images}")
            return messages
        try:
            return placed(messages, len(task.images), self._spelling.reserved)
        except ValueError as error:
            raise _task_error(task, str(error)) from None

    def is_bare(self, task: Task) -> bool:
        """True if the task's prompt is given to the model as plain text, without a chat template."""
        return not self.has_template or (self._config.chat_template == "off" and isinstance(task.prompt, str))

    def _as_text(self, value: Any) -> Any:
        """Guards the texts within a row's value, so that special tokens spelled in them stay text."""
        return guarded_message({"role": "", "value": value}, self.finders.typed[1])["value"]

    def _for_template(self, task: Task, messages: list[Message]) -> list[Message]:
        """Returns the messages with their thoughts and images in the form that the template takes."""
        bare, in_place = self.is_bare(task), self.reply_format.with_thought_in_place
        messages = [in_place(m) if m["role"] == "assistant" else m for m in messages]
        if not bare and (self.template.takes_parts if self._spelling else self.template.needs_parts):
            return [{**m, "content": as_parts(m["content"], marked=bool(task.images))} for m in messages]
        if self._spelling and task.images:
            return [{**m, "content": m["content"].replace(MARK, self._spelling.fenced_token)} for m in messages]
        return messages

    def text(self, task: Task, messages: list[Message], *, finished: bool = False) -> str:
        bare, tools, messages = self.is_bare(task), self.tools(task), self._for_template(task, messages)
        if bare and tools:
            raise _task_error(task, "tools are shown by a chat template. Set data.chat_template, or rename the column.")
        if bare:
            if [message["role"] for message in messages] not in (["user"], ["system", "user"]):
                raise _task_error(
                    task,
                    "the prompt has several turns, but the model has no chat template. "
                    "Set data.chat_template to a Jinja file, or use a chat model.",
                )
            return "\n\n".join(message["content"] for message in messages if message["content"])
        try:
            return self.tool_format.render(messages, self._as_text(tools), finished=finished)
        except Exception as error:  # Templates raise whatever they like at roles that they do not take.
            reason = str(error).partition("\n")[0][:300].rstrip(".")
            raise _task_error(
                task,
                f"the chat template failed: {reason}. Check the messages, data.system_prompt and data.chat_template.",
            ) from None


def _task_error(task: Task, problem: str) -> UserError:
    return UserError(f"{task.id or task.origin or 'A task'}: {problem}")


def _read_setting(key: str, path: str) -> str:
    try:
        return read_text(Path(path).expanduser())
    except UserError as error:
        raise UserError(f"data.{key} names a Jinja file: {error}") from None


def _messages_of(task: Task) -> list[Message]:
    messages = as_messages(task.prompt)
    if not messages or not all(
        isinstance(message, dict) and "role" in message and isinstance(message.get("content"), str)
        for message in messages
    ):
        raise _task_error(task, 'a prompt must be text, or a list like [{"role": "user", "content": "text"}].')
    return composed(messages)


def composed(messages: Sequence[Message]) -> list[Message]:
    """Returns the messages in Unicode NFC. macOS writes accents as separate characters, which tokenize differently."""
    return [with_texts_changed(message, partial(unicodedata.normalize, "NFC")) for message in messages]
