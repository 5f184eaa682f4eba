"""Rolls out tasks of one turn: messages become tokens, an engine samples, and the samples become episodes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from etude.chat.prompts import Prompt, PromptRenderer
from etude.engines.interface import Completion, Engine, Request, SamplingParams, complete
from etude.types import Episode, Group, RawCompletion, Task


class Rollout:
    def __init__(self, engine: Engine, renderer: PromptRenderer, tokenizer: Any) -> None:
        self.engine = engine
        self.renderer, self._tokenizer = renderer, tokenizer

    def roll_out(
        self,
        tasks: Sequence[Task],
        seeds: Sequence[tuple[int, ...]],
        sampling: SamplingParams,
        policy_version: int,
        watch: Callable[[str], None] | None = None,
        renderer: PromptRenderer | None = None,
    ) -> list[Group]:
        """Returns a group for each task, with an episode for each of its seeds. `watch` sees each reply as it grows."""

        def show(prompt: Prompt, tokens: tuple[int, ...]) -> None:
            assert watch is not None
            watch(self.renderer.parser.text_of(tokens, prompt.prefill, prompt.tokens[-1:]))

        prompts = [(renderer or self.renderer).render(task) for task in tasks]
        requests = [
            Request(prompt.tokens, task_seeds, sampling, partial(show, prompt) if watch else None, prompt.images)
            for prompt, task_seeds in zip(prompts, seeds, strict=True)
        ]
        return [
            Group(task, tuple(self.episode(prompt, sample, sampling, policy_version) for sample in samples))
            for task, prompt, samples in zip(tasks, prompts, complete(self.engine, requests), strict=True)
        ]

    def episode(self, prompt: Prompt, sample: Completion, sampling: SamplingParams, policy_version: int) -> Episode:
        """Turns a finished reply into an episode of one turn."""
        assert sample.stop is not None
        trajectory, parser = sample.trajectory(prompt.tokens, prompt.images), self.renderer.parser
        shown = sample.tokens[:-1] if sample.stop == "eos" else sample.tokens
        reply = parser.reply_of(prompt.tokens, shown, prompt.prefill)
        if sample.stop == "stop_string":
            start = len(prompt.prefill) if reply.startswith(prompt.prefill) else 0
            reply = reply[:start] + _up_to_stop(reply[start:], sampling.stop)
        text = _up_to_stop(self._plain_text(shown), sampling.stop)
        parsed = parser.by_own_schema(prompt.tokens, sample.tokens)
        raw = RawCompletion(text, (), (parsed,) if parsed else ()) if parsed or text != reply else None
        asked = prompt.messages[:-1] if prompt.messages[-1]["role"] == "assistant" else prompt.messages
        messages = (*asked, {"role": "assistant", "content": reply})
        return Episode((trajectory,), messages, reply, sample.stop, policy_version, sample.entropy, raw=raw)

    def _plain_text(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text


def _up_to_stop(text: str, stops: Sequence[str]) -> str:
    """Ends a text with its first stop string, since the last token may run on past that."""
    return text[: min((text.index(stop) + len(stop) for stop in stops if stop in text), default=None)]
