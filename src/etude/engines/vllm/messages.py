"""A request as vLLM takes it, and what comes back. Token ids go in and out, and text is never encoded again."""

import base64
import math
from collections.abc import Sequence
from typing import Any

from etude.engines.interface import Completion, Request, Vocabulary
from etude.errors import RunError
from etude.images.decoding import encode
from etude.model.vision.processing import Processing
from etude.system.endpoint import PassingError
from etude.types import StopReason

_NEVER = -100  # the strongest bias that the API takes


def question(
    request: Request, vocabulary: Vocabulary, banned: Sequence[int], processing: Processing | None
) -> tuple[str, dict[str, Any]]:
    """Returns a route and a body. Every field is set, as the server would fill gaps from the generation config."""
    sampling = request.sampling
    settings = {
        **{"n": len(request.seeds), "seed": request.seeds[0] >> 1, "max_tokens": sampling.max_new_tokens},
        **{"temperature": sampling.temperature, "top_k": sampling.top_k or 0, "top_p": sampling.top_p},
        **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "min_tokens": 0},
        **{"ignore_eos": True, "stop_token_ids": sorted(vocabulary.stop_tokens), "stop": list(sampling.stop)},
        **{"skip_special_tokens": False, "logit_bias": dict.fromkeys(banned, _NEVER), "watermarking": False},
        **{"min_p": sampling.min_p, "logprobs": 0},
    }
    if not request.images:
        return "/v1/completions", settings | {"prompt": request.prompt, "return_token_ids": True, "stream": False}
    assert processing is not None
    urls = (f"data:image/png;base64,{base64.b64encode(encode(one.load())).decode()}" for one in request.images)
    return "/inference/v1/generate", {
        "token_ids": processing.unexpanded(request.prompt, [one.size for one in request.images]),
        "content_parts": [{"type": "image_url", "url": url} for url in urls],
        "sampling_params": settings,
        "return_token_ids": True,
    }


def completions(
    answer: Any, handle: int, request: Request, vocabulary: Vocabulary, processing: Processing | None
) -> list[Completion]:
    try:
        choices = sorted(answer["choices"], key=lambda choice: choice["index"])
        seen = tuple(answer["prompt_token_ids"] if request.images else choices[0]["prompt_token_ids"])
        found = [_completion(choice, handle, vocabulary) for choice in choices]
        if [one.sample for one in found] != list(range(len(request.seeds))):
            raise ValueError
    except (LookupError, TypeError, ValueError):
        raise PassingError("answered without token ids and log-probs for each sample") from None
    if seen != request.prompt:
        bounds = request.images and processing and processing.bounded.settings
        raise RunError(
            f"The vLLM server made {len(seen)} tokens of a prompt that has {len(request.prompt)} here, or other ones. "
            + (f"Start it with these --mm-processor-kwargs: {bounds}" if bounds else "Does it serve model.path?")
        )
    return found


def _completion(choice: dict[str, Any], handle: int, vocabulary: Vocabulary) -> Completion:
    tokens, given = tuple(choice["token_ids"]), choice["logprobs"]
    logprobs = tuple(given.get("token_logprobs") or [one["logprob"] for one in given["content"]])
    if choice["finish_reason"] not in ("stop", "length"):
        raise PassingError(f"gave a reply up ({choice['finish_reason']})")
    if len(logprobs) != len(tokens) or not all(map(math.isfinite, logprobs)):
        raise ValueError
    stop: StopReason = "stop_string" if choice["finish_reason"] == "stop" else "length"
    # The server gives no entropy. The sampled tokens' surprise has the same mean.
    entropy = -sum(logprobs)
    return Completion(
        handle, choice["index"], tokens, logprobs, entropy, "eos" if tokens[-1] in vocabulary.stop_tokens else stop
    )
