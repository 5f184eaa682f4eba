"""Finds out, with a few requests for one token, whether a server can sample as a run needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from etude.engines.interface import Request, SamplingParams, Vocabulary
from etude.engines.vllm.messages import GENERATE, STRONGEST_BIAS, only_sample, question, replay_question
from etude.errors import RunError

Ask = Callable[[str, dict[str, Any], str], Any]
"""Sends a body to a route, and returns the answer. The last argument is the remedy to give if the server refuses."""

_CERTAIN = 1e-3  # how near to 0 the log-prob of a forced token is


@dataclass(frozen=True)
class Needs:
    """What a run asks of a server."""

    sampling: SamplingParams
    vocabulary: Vocabulary
    banned: tuple[int, ...]
    context: int
    """The most tokens that a prompt and its reply may have."""
    context_setting: str
    """The setting that lowers `context`."""
    images: bool

    @property
    def plain_tokens(self) -> list[int]:
        """Two tokens that any model has, and that are not banned."""
        return sorted(set(range(len(self.banned) + 2)) - set(self.banned))[:2]


def check_context(url: str, served: int | None, needs: Needs) -> None:
    """Refuses a server whose context is too short, since it would cut replies off early or refuse their prompts."""
    if served and served < needs.context:
        raise RunError(
            f"The vLLM server at {url} holds {served:,} tokens, and a prompt with its reply may have "
            f"{needs.context:,}. Raise its --max-model-len, or lower {needs.context_setting}."
        )


def check_sampling(url: str, ask: Ask, needs: Needs) -> bool:
    """Refuses a server that cannot give the log-probs that the trainer computes, and returns whether it must replay.

    Those are at the sampling temperature, and before any top-k, top-p or min-p cut. vLLM gives either raw ones, from
    before both, or processed ones, from after both. A reply drawn with a cut is then replayed without it.
    """
    sampling, tokens = needs.sampling, needs.plain_tokens
    request = Request((tokens[0],), (0,), replace(sampling, max_new_tokens=1))
    route, body = question(request, needs.vocabulary, needs.banned, None)
    if needs.images:
        ask(
            GENERATE,
            {"token_ids": request.prompt, "sampling_params": {"max_tokens": 1}},
            "Images need --enable-scale-out.",
        )

    def is_certain_when_forced(token: int) -> bool:
        forcing = body | {"temperature": 1.0, "logit_bias": body["logit_bias"] | {token: STRONGEST_BIAS}}
        return abs(only_sample(ask(route, forcing, ""))[1][0]) < _CERTAIN

    flags = "--logprobs-mode processed_logprobs" + " --enable-trace-replay --enable-scale-out" * sampling.cuts
    if not all(map(is_certain_when_forced, tokens)):  # raw log-probs cannot make two tokens certain
        if sampling.temperature != 1:
            raise RunError(
                f"The vLLM server at {url} gives log-probs from before rollout.temperature is applied. "
                f"Start it with {flags}."
            )
        return False
    if sampling.cuts:
        remedy = "without --logprobs-mode" if sampling.temperature == 1 else f"with {flags}"
        ask(
            *replay_question(request, tokens[:1], needs.vocabulary, needs.banned, None),
            f"Its log-probs are from after the cut of rollout.top_k, top_p or min_p. Start it {remedy}.",
        )
    return sampling.cuts
