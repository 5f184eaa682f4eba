"""Rolls out tasks of one turn: messages become tokens, an engine samples, and the samples become episodes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from etude.chat.prompts import Prompt, PromptRenderer
from etude.engines.interface import Completion, Engine, Request, SamplingParams, complete
from etude.types import Episode, Group, Task, Trajectory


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
            watch(prompt.prefill + self._text(prompt, tokens))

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
        tokens = prompt.tokens + sample.tokens
        trajectory = Trajectory(tokens, tuple(range(len(prompt.tokens), len(tokens))), sample.logprobs, prompt.images)
        written = self._text(prompt, sample.tokens[:-1] if sample.stop == "eos" else sample.tokens)
        if ends := [written.index(stop) + len(stop) for stop in sampling.stop if stop in written]:
            written = written[: min(ends)]  # the last token may run on past the stop string
        reply = prompt.prefill + written
        asked = prompt.messages[:-1] if prompt.messages[-1]["role"] == "assistant" else prompt.messages
        messages = (*asked, {"role": "assistant", "content": reply})
        return Episode((trajectory,), messages, reply, sample.stop, policy_version, sample.entropy)

    def _text(self, prompt: Prompt, tokens: tuple[int, ...]) -> str:
        def decode(ids: tuple[int, ...]) -> str:
            text: str = self._tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)
            return text

        if not prompt.prefill:
            return decode(tokens)
        # Some tokenizers drop a text's leading space, which here stands between the prefill and the rest.
        last = prompt.tokens[-1:]
        whole, start = decode(last + tokens), decode(last)
        return whole.removeprefix(start) if whole.startswith(start) else decode(tokens)
