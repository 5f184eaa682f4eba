"""Builds an episode's tokens turn by turn. Sampled tokens are kept as they are, and only new text is tokenized.

    prompt | reply <end> | results, and the cue for the next | reply <end> ...
             ^^^^^^^^^^^                                       ^^^^^^^^^^^ actions

Some templates rewrite earlier turns once more turns follow. The model is then shown the template's version, which
starts a new trajectory.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from etude.chat.literal_text import guarded_message
from etude.chat.prefill import prefill_of
from etude.chat.prompts import Prompt, PromptRenderer
from etude.chat.reply_text import reply_text
from etude.errors import UnusableRow, UserError
from etude.system.text import HALF_CHARACTER
from etude.types import Message, Task, Trajectory, joined_routing


class Conversation:
    def __init__(self, renderer: PromptRenderer, task: Task, prompt: Prompt) -> None:
        self._renderer, self._task = renderer, task
        self.prompt = prompt
        """This is the prompt for the current turn."""
        self.trajectories: list[Trajectory] = []
        self.messages = list(prompt.messages)
        self.goes_on = False
        """True if the current prompt begins with the whole of the last trajectory."""
        self._guarded = list(prompt.guarded)
        self._spellings: list[str] = []
        """The last reply's text as it was sampled, and as the template writes it, without its end token."""
        self._end = ""

    def add_reply(self, turn: Trajectory, reply: str, end: str) -> None:
        """Appends a sampled turn. `end` is the text of the end token that stopped it, or empty if none did."""
        if self.goes_on:
            past = self.trajectories.pop()
            turn = replace(
                turn,
                actions=past.actions + turn.actions,
                sampler_logprobs=past.sampler_logprobs + turn.sampler_logprobs,
                routing=joined_routing(past.routing, turn.routing),
            )
        self.trajectories.append(turn)
        if self.messages[-1]["role"] == "assistant":  # a prefill, which the reply already includes
            del self.messages[-1], self._guarded[-1]
        self.messages.append({"role": "assistant", "content": reply})
        message, self._spellings = self._for_the_template(reply)
        self._guarded.append(message)
        self._end = end

    def add_messages(self, messages: Sequence[Message]) -> None:
        """Appends messages from tools or the environment. A role that the template would not show becomes `user`."""
        for message in messages:
            content = HALF_CHARACTER.sub("\ufffd", message["content"])
            role = message["role"] if self._renderer.shows_later(self._task, message["role"]) else "user"
            self.messages.append({**message, "role": role, "content": content})
            self._guarded.append(guarded_message(self.messages[-1], self._renderer.finders.added))

    def prepare_turn(self) -> None:
        """Sets `prompt` for the next turn, extending the last trajectory's tokens where the template allows."""
        text, images = self._renderer.text(self._task, self._guarded), self.prompt.images
        tokens = self._extended_to(text)
        self.goes_on = tokens is not None
        tokens = tokens or self._renderer.tokens(self._task, text, images)
        self.prompt = Prompt(tuple(self._guarded), text, tokens, prefill_of(self._guarded, text), images)

    def follow(self, task: Task, prompt: Prompt) -> bool:
        """Takes a prompt that someone else has put together as the next turn's, if it continues the last trajectory."""
        if prompt.images != self.prompt.images or (tokens := self._extended_to(prompt.text)) is None:
            return False
        self._task, self.prompt, self.goes_on = task, replace(prompt, tokens=tokens), True
        self.messages += prompt.messages[len(self.messages) :]
        self._guarded = list(prompt.guarded)
        return True

    def _extended_to(self, text: str) -> tuple[int, ...] | None:
        """Returns the last trajectory's tokens and those that `text` adds, or None if `text` rewrites that turn."""
        gap, usual_end = self._renderer.closing(self._task)
        endings = (gap + self._end, self._end, gap + usual_end) if self._end else ("",)
        pasts = (self.prompt.text + spelling + ending for spelling in self._spellings for ending in endings)
        if (before := next(filter(text.startswith, pasts), None)) is None:
            return None
        return self.trajectories[-1].tokens + self._renderer.tokens_after(before, text[len(before) :])

    def _for_the_template(self, reply: str) -> tuple[Message, list[str]]:
        """Returns a reply as the message that a server would give the template, and its spellings after the prompt."""
        renderer, task, form = self._renderer, self._task, self._renderer.reply_format
        as_sampled, prefill = renderer.as_typed(
            task, [{"role": "assistant", "content": text} for text in (reply, self.prompt.prefill)]
        )
        spellings = [as_sampled["content"].removeprefix(prefill["content"])]
        if self.prompt.guarded[-1]["role"] == "assistant":
            return as_sampled, spellings
        parsed = renderer.parser.message_of(reply, renderer.tools(task))
        (message,) = renderer.as_typed(task, [parsed | {"content": parsed["content"].lstrip()}])
        with suppress(UnusableRow, UserError):
            text = reply_text(renderer, task, self.prompt, message)
            return message, [*spellings, text.removesuffix(form.call_end or "").removesuffix(form.closing[1])]
        return as_sampled, spellings
