"""A request as vLLM takes it, and what comes back. Token ids go in and out, and text is never encoded again."""

import base64
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from etude.engines.interface import Completion, Request, SamplingParams, Vocabulary
from etude.engines.sequence import SequenceState
from etude.errors import RunError
from etude.images.decoding import encode
from etude.model.vision.processing import Processing
from etude.system.endpoint import PassingError

COMPLETIONS, GENERATE = "/v1/completions", "/inference/v1/generate"
STRONGEST_BIAS = 100
_MOST_BIASES = 1024
_MOST_STOP_STRINGS = 4  # the server refuses more, so replies are cut at the others here


def question(
    request: Request, vocabulary: Vocabulary, banned: Sequence[int], processing: Processing | None
) -> tuple[str, dict[str, Any]]:
    """Returns the route and the body that ask for the request's samples."""
    settings = _settings(request, vocabulary, banned)
    if not request.images:
        return COMPLETIONS, settings | {"prompt": request.prompt, "return_token_ids": True, "stream": False}
    return GENERATE, _generate_body(request, settings, processing)


def replay_question(
    request: Request,
    tokens: Sequence[int],
    vocabulary: Vocabulary,
    banned: Sequence[int],
    processing: Processing | None,
) -> tuple[str, dict[str, Any]]:
    """Returns the route and the body that make the server write `tokens` again, for their log-probs with no cut."""
    uncut = replace(request, seeds=(0,), sampling=SamplingParams(len(tokens), request.sampling.temperature))
    settings = _settings(uncut, vocabulary, banned) | {"trace_decode_token_ids": list(tokens)}
    return GENERATE, _generate_body(request, settings, processing)


def completions(
    answer: Any, handle: int, request: Request, vocabulary: Vocabulary, processing: Processing | None
) -> list[Completion]:
    with _reading():
        choices = sorted(answer["choices"], key=lambda choice: choice["index"])
        seen = tuple(answer["prompt_token_ids"] if request.images else choices[0]["prompt_token_ids"])
        if [choice["index"] for choice in choices] != list(range(len(request.seeds))):
            raise ValueError
        found = [_completion(choice, handle, request, vocabulary) for choice in choices]
    if seen != request.prompt:
        bounds = request.images and processing and processing.bounded.settings
        raise RunError(
            f"The vLLM server made {len(seen)} tokens of a prompt that has {len(request.prompt)} here, or other ones. "
            + (f"Start it with these --mm-processor-kwargs: {bounds}" if bounds else "Does it serve model.path?")
        )
    return found


def only_sample(answer: Any) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """Returns the tokens and the log-probs of an answer that has one sample."""
    with _reading():
        return _drawn(answer["choices"][0])


def with_replayed_logprobs(completion: Completion, answer: Any) -> Completion:
    """Returns the completion with the log-probs from the answer to its `replay_question`."""
    tokens, logprobs = only_sample(answer)
    if tokens != completion.tokens:
        raise RunError("The vLLM server did not replay the tokens that it was given. It needs vLLM 0.32 or later.")
    return replace(completion, logprobs=logprobs, entropy=-sum(logprobs))


def _settings(request: Request, vocabulary: Vocabulary, banned: Sequence[int]) -> dict[str, Any]:
    """Sets every sampling field, as the server would fill gaps from the generation config."""
    sampling = request.sampling
    return {
        **{"n": len(request.seeds), "seed": request.seeds[0] >> 1, "max_tokens": sampling.max_new_tokens},
        **{"temperature": sampling.temperature, "top_k": sampling.top_k or 0, "top_p": sampling.top_p},
        **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "min_tokens": 0},
        **{"ignore_eos": True, "stop_token_ids": sorted(vocabulary.stop_tokens)},
        **{
            "stop": list(sampling.stop[:_MOST_STOP_STRINGS]),
            "logit_bias": dict.fromkeys(banned[:_MOST_BIASES], -STRONGEST_BIAS),
        },
        **{"skip_special_tokens": False, "watermarking": False, "min_p": sampling.min_p, "logprobs": 0},
    }


def _generate_body(request: Request, settings: dict[str, Any], processing: Processing | None) -> dict[str, Any]:
    body = {"token_ids": request.prompt, "sampling_params": settings, "return_token_ids": True}
    if not request.images:
        return body
    assert processing is not None
    urls = (f"data:image/png;base64,{base64.b64encode(encode(one.load())).decode()}" for one in request.images)
    return body | {
        "token_ids": processing.unexpanded(request.prompt, [one.size for one in request.images]),
        "content_parts": [{"type": "image_url", "url": url} for url in urls],
    }


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError):
        raise PassingError("answered without token ids and log-probs for each sample") from None


def _drawn(choice: dict[str, Any]) -> tuple[tuple[int, ...], tuple[float, ...]]:
    if choice["finish_reason"] not in ("stop", "length"):
        raise PassingError("gave a reply up")
    tokens, given = tuple(choice["token_ids"]), choice["logprobs"]
    logprobs = tuple(given.get("token_logprobs") or [one["logprob"] for one in given["content"]])
    if not tokens or len(logprobs) != len(tokens) or not all(map(math.isfinite, logprobs)):
        raise ValueError
    return tokens, logprobs


def _completion(choice: dict[str, Any], handle: int, request: Request, vocabulary: Vocabulary) -> Completion:
    """Reads one sample, and ends it where the native engine would."""
    tokens, logprobs = _drawn(choice)
    reply = SequenceState(handle, choice["index"], replace(request, resumes=(), watch=None), vocabulary)
    # The server gives no entropy. The sampled tokens' surprise has the same mean.
    reply.add_several(tokens, logprobs, [-logprob for logprob in logprobs])
    if not reply.stop and choice["finish_reason"] == "length":
        wanted = request.sampling.max_new_tokens
        raise RunError(
            f"The vLLM server cut a reply off after {len(tokens)} of its {wanted} tokens. Start it with "
            f"--generation-config vllm, and a --max-model-len of at least {len(request.prompt) + wanted}."
        )
    return replace(reply.completion(), stop=reply.stop or "stop_string")
