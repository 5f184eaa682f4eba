"""Rolls out tasks of one turn: messages become tokens, an engine samples, and the samples become episodes."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from etude.chat.prompts import Prompt, PromptRenderer
from etude.chat.thoughts import THOUGHT_TAG
from etude.engines.interface import Completion, Engine, Request, SamplingParams, complete
from etude.rollout.completions import parsed_message
from etude.types import Episode, Group, RawCompletion, Task, Trajectory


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
        shown = sample.tokens[:-1] if sample.stop == "eos" else sample.tokens
        reply = prompt.prefill + _up_to_stop(self._text(prompt, shown), sampling.stop)
        text = _up_to_stop(self._plain_text(shown), sampling.stop)
        parsed = parsed_message(self._tokenizer, prompt.tokens, sample.tokens)
        raw = RawCompletion(text, (), (parsed,) if parsed else ()) if parsed or text != reply else None
        asked = prompt.messages[:-1] if prompt.messages[-1]["role"] == "assistant" else prompt.messages
        messages = (*asked, {"role": "assistant", "content": reply})
        return Episode((trajectory,), messages, reply, sample.stop, policy_version, sample.entropy, raw=raw)

    def _plain_text(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text

    @cached_property
    def _special_tokens(self) -> tuple[set[int], set[int]]:
        """Returns the ids of the special tokens that open or close a thought, and the ids of all the others."""
        special = {id_: token.content for id_, token in self._tokenizer.added_tokens_decoder.items() if token.special}
        thought_tags = {id_ for id_, text in special.items() if THOUGHT_TAG.fullmatch(text)}
        return thought_tags, set(special) - thought_tags

    def _text(self, prompt: Prompt, tokens: tuple[int, ...]) -> str:
        """Decodes a reply. Of the special tokens only thinking tags are kept, so that a thought is not an answer."""

        def decode(ids: tuple[int, ...]) -> str:
            thought_tags, hidden = self._special_tokens
            if thought_tags.isdisjoint(ids):
                return self._plain_text(ids)
            kept = [id_ for id_ in ids if id_ not in hidden]
            text: str = self._tokenizer.decode(kept, skip_special_tokens=False, clean_up_tokenization_spaces=False)
            return text

        if not prompt.prefill:
            return decode(tokens)
        # Some tokenizers drop a text's leading space, which here stands between the prefill and the rest.
        last = prompt.tokens[-1:]
        whole, start = decode(last + tokens), decode(last)
        return whole.removeprefix(start) if whole.startswith(start) else decode(tokens)


def _up_to_stop(text: str, stops: Sequence[str]) -> str:
    """Ends a text with its first stop string, since the last token may run on past that."""
    return text[: min((text.index(stop) + len(stop) for stop in stops if stop in text), default=None)]
