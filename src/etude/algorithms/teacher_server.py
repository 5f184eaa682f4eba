"""Asks a server for a teacher's log-probs, with the `prompt_logprobs` field that vLLM adds to OpenAI's completions."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Any
from urllib.parse import urlunsplit

from etude.config.teacher import TeacherConfig
from etude.errors import RunError, UserError
from etude.system.endpoint import JsonServer, PassingError, Refusal, pause_after, split_url
from etude.system.secrets import revealed
from etude.types import Trajectory

_LARGEST_RESPONSE = 64 * 2**20


class TeacherServer:
    def __init__(self, config: TeacherConfig) -> None:
        address = split_url(revealed(config.url))
        url = urlunsplit(address._replace(path=address.path.rstrip("/") or "/v1"))
        self._config = config
        self._server = JsonServer(url, config.api_key_env, config.request_timeout, _LARGEST_RESPONSE)

    def logprobs(self, trajectories: Sequence[Trajectory]) -> list[float]:
        """Returns the log-prob of every action, in order. Equal trajectories are sent once."""
        distinct = list(dict.fromkeys((one.tokens, one.actions) for one in trajectories))
        pool = ThreadPoolExecutor(self._config.concurrency)
        try:
            scores = dict(zip(distinct, pool.map(lambda one: self._scored(*one), distinct), strict=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [value for one in trajectories for value in scores[one.tokens, one.actions]]

    def check_tokenizer(self, text: str, tokens: Sequence[int]) -> None:
        """Raises `UserError` unless the server answers, and turns `text` into the student's `tokens`."""
        try:
            entries = self._prompt_logprobs(text, retries=min(1, self._config.retries))
        except RunError as error:
            raise UserError(str(error)) from None
        theirs = entries[1:] if len(entries) == len(tokens) + 1 else entries  # a server may add a BOS all the same
        same = len(theirs) == len(tokens) and all(
            isinstance(entry, dict) and str(token) in entry for token, entry in zip(tokens[1:], theirs[1:], strict=True)
        )
        if not same:
            raise UserError(
                f"its tokenizer differs from the student's: {self._server.url} turns a sample text into other token "
                "ids. The teacher scores the student's own tokens, so choose one of the same family."
            )

    def _scored(self, tokens: tuple[int, ...], actions: tuple[int, ...]) -> list[float]:
        entries = self._prompt_logprobs(list(tokens[: actions[-1] + 1]), self._config.retries)
        try:
            if len(entries) == actions[-1] + 1:
                return [float(entries[at][str(tokens[at])]["logprob"]) for at in actions]
        except (LookupError, TypeError, ValueError):
            pass
        raise RunError(f"The teacher at {self._server.url} gave prompt_logprobs for other tokens than it was sent.")

    def _prompt_logprobs(self, prompt: str | list[int], retries: int) -> list[Any]:
        """Returns an entry for each of the prompt's tokens, which maps its id to its log-prob. The first is None."""
        body = {"model": self._config.model, "prompt": prompt, "prompt_logprobs": 0, "add_special_tokens": False}
        for tries in count(1):
            try:
                answer = self._server.call("/completions", body | {"max_tokens": 1, "temperature": 1.0})
                break
            except (PassingError, Refusal) as error:
                if isinstance(error, Refusal) or tries > retries:
                    raise RunError(f"The teacher at {self._server.url} {error}") from None
                time.sleep(pause_after(tries, error.pause))
        try:
            return list(answer["choices"][0]["prompt_logprobs"])
        except (LookupError, TypeError):
            raise RunError(
                f"The teacher at {self._server.url} answered without prompt_logprobs. Serve it with vLLM, or give "
                "the model itself as the teacher."
            ) from None
